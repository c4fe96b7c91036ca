import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from conversation.cli.options import with_settings
from conversation.settings import Settings
from tests.support.commands import conversation


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "conversation", "chat", "--help"]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "fastapi", "huggingface_hub.hf_api"}


def test_every_setting_is_a_flag_that_wins_over_the_file(tmp_path):
    (tmp_path / "conversation.toml").write_text('model = "a/b"\nhistory_tokens = 1\nspeculation = false')
    seen, app = [], typer.Typer()

    @app.command()
    @with_settings
    def command(settings: Settings, word: str):
        seen.append(
            (word, settings.model, settings.history_tokens, settings.prefix_cache, settings.speculation)
        )

    CliRunner().invoke(app, ["hi", "--path", str(tmp_path), "--history-tokens", "2", "--no-prefix-cache"])
    assert seen == [("hi", "a/b", 2, False, False)]
    flags = {flag for option in typer.main.get_command(app).params for flag in option.opts}
    assert flags >= {f"--{name.replace('_', '-')}" for name in Settings.model_fields}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ask", "Hi", "--engine", "fast"], "`engine`"),
        (["ask", "Hi", "--temperature", "-1"], "temperature"),
        (["ask", "Hi", "--persona", "caoch"], "Did you mean 'coach'"),
        (["ask", " "], "The message is empty"),
        (["prompt"], "The message is empty"),
        (["chat", "--resume", "/no/chat.json"], "can't be read"),
        (["chat", "--save", "/no/chat.json"], "not a folder"),
        (["chat", "--greeting", "2"], "at most 1"),
        (["chat", "--url", "localhost"], "The URL must"),
    ],
)
def test_bad_input_is_one_line_before_any_model_loads(arguments, cause):
    ran = conversation(*arguments)
    assert (ran.code, ran.out, len(ran.err.splitlines())) == (1, "", 1)
    assert cause in ran.err
