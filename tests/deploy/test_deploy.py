"""Deploying, with the real Hub client against a mock."""

import shutil
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import HfApi, constants

from conversation.deploy import endpoint
from conversation.deploy.folder import files_in
from tests.support.hub_mock import TOKEN

NAME = "robin/my-coach"

pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture
def deploy(command, bundle):
    return lambda *flags: command("deploy", bundle, "--yes", *flags)


def edit(bundle, tokens):
    (bundle / "conversation.toml").write_text(f'model = "model"\nmax_new_tokens = {tokens}\n')


def test_a_first_deploy_is_private_pinned_and_scales_to_zero(hub, deploy, bundle):
    (bundle / ".env").write_text(f"HF_TOKEN={TOKEN}")
    ran = deploy()
    commit, files = hub.head(NAME)
    made = hub.endpoints[NAME]
    assert ran.status == 0
    assert hub.repos[NAME]["private"]
    assert ".env" not in files
    assert files == {".gitattributes": b""} | {name: p.read_bytes() for name, p in files_in(bundle).items()}
    assert (made["model"]["repository"], made["model"]["revision"]) == (NAME, commit)
    assert (made["model"]["task"], made["model"]["image"]) == ("custom", {"huggingface": {}})
    assert made["compute"]["scaling"] == {"minReplica": 0, "maxReplica": 1, "scaleToZeroTimeout": 15}
    assert (made["compute"]["instanceType"], made["type"]) == ("nvidia-t4", "authenticated")
    assert "initializing" in ran.err
    assert "Hello from the endpoint." in ran.out


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("logged_in", [False, True])
def test_the_printed_curl_works(deploy, monkeypatch, logged_in):
    if logged_in:
        monkeypatch.delenv("HF_TOKEN")
        Path(constants.HF_TOKEN_PATH).write_text(TOKEN)
    curl = next(part for part in deploy().out.split("\n\n") if part.startswith("curl http://127.0.0.1"))
    assert b"Hello from the endpoint." in subprocess.check_output(["sh", "-c", curl])


@pytest.mark.parametrize(("typed", "agreed"), [("y\n", True), ("n\n", False), ("", False)])
def test_the_plan_and_price_come_before_any_change(hub, command, bundle, typed, agreed):
    ran = command("deploy", bundle, typed=typed)
    price = "$0.55" if hasattr(HfApi, "list_inference_endpoints_hardware") else "$0.50"
    assert ran.out.index(f"{price} an hour") < ran.out.index("Go ahead?")
    assert (ran.status == 0, bool(hub.repos), bool(hub.endpoints)) == (agreed,) * 3


def test_a_dry_run_needs_no_token_and_sends_nothing(hub, command, bundle, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    ran = command("deploy", bundle, "--dry-run", "--instance", "L4", "--min-replicas", 1, "--max-replicas", 2)
    assert "$0.80 an hour for each running replica; $584 to $1,168 a month" in ran.out
    assert (ran.status, hub.seen) == (0, [])


def test_with_no_folder_the_settings_are_bundled(hub, command, model):
    assert command("deploy", "--model", model, "--max-new-tokens", 9, "--namespace", "team", "-y").status == 0
    assert b"max_new_tokens = 9" in hub.head("team/coach")[1]["conversation.toml"]


def test_a_second_run_changes_nothing_and_keeps_earlier_choices(hub, deploy):
    deploy("--instance", "nvidia-l4", "--max-replicas", 3, "--idle-minutes", 30, "--region", "eu")
    before = hub.changes()
    assert deploy().status == 0
    assert hub.changes() == before
    made = hub.endpoints[NAME]
    assert made["compute"].get("geoRegion") == "eu" or made["provider"]["region"] == "eu-west-1"


def test_a_changed_bundle_updates_only_the_revision(hub, deploy, bundle):
    (bundle / "notes.txt").write_text("soon gone")
    deploy("--max-replicas", 3)
    (bundle / "notes.txt").unlink()
    assert deploy().status == 0
    commit, files = hub.head(NAME)
    assert "notes.txt" not in files
    assert [seen.json for seen in hub.seen if seen.method == "PUT"] == [{"model": {"revision": commit}}]


def test_server_mode_runs_the_image_with_its_secrets(hub, deploy):
    ran = deploy("--mode", "server", "--image", "example/bot:1", "--secret", "HF_TOKEN")
    made = hub.endpoints[NAME]["model"]
    assert ran.status == 0
    assert made["image"] == {"custom": {"url": "example/bot:1", "port": 8080, "healthRoute": "/health"}}
    assert made["secrets"] == {"HF_TOKEN": TOKEN}
    assert "EXPOSE 8080" in (Path(__file__).parents[2] / "Dockerfile").read_text()
    assert "example/bot:1" in deploy().out
    assert "delete it first" in deploy("--mode", "handler").error


def test_a_servers_own_key_goes_beside_the_hub_token(hub, deploy, monkeypatch):
    monkeypatch.setenv("CONVERSATION_API_KEY", "open-sesame")
    ran = deploy("--mode", "server", "--image", "example/bot:1", "--secret", "CONVERSATION_API_KEY")
    assert ran.status == 0
    assert [seen.path for seen in hub.seen if seen.headers["X-API-Key"] == "open-sesame"] == ["/bot"]
    assert '-H "X-API-Key: $CONVERSATION_API_KEY"' in ran.out
    assert "open-sesame" not in ran.out + ran.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--mode", "server"], "needs --image"),
        (["--mode", "handler", "--image", "x"], "--mode server"),
        (["--name", "My Coach"], "--name"),
        (["--repo", "a/b/c"], "--repo"),
        (["--instance", "nvidia-l5"], "Did you mean 'nvidia-l4-x1'"),
        (["--min-replicas", 3, "--max-replicas", 2], "--min-replicas"),
        (["--min-replicas", 1, "--idle-minutes", 20], "--min-replicas 0"),
        (["--secret", TOKEN], "environment variable"),
        (["--persona", "none"], "conversation bundle"),
    ],
)
def test_wrong_flags_change_nothing(hub, deploy, flags, cause):
    assert cause in deploy(*flags).error
    assert not hub.repos


@pytest.mark.parametrize(
    ("repo", "cause"), [({"private": False}, "is public"), ({"files": {"model.bin": b"1"}}, "other files")]
)
def test_a_repo_that_is_not_ours_to_fill_is_left_alone(hub, deploy, repo, cause):
    hub.add_repo(NAME, **repo)
    assert cause in deploy().error
    assert hub.changes() == []


def test_an_endpoint_that_serves_another_repo_is_left_alone(hub, deploy):
    deploy("--repo", "other")
    assert "serves robin/other" in deploy().error
    assert NAME not in hub.repos


@pytest.mark.parametrize(
    ("token", "cause"), [("", "There is no Hub token"), ("hf_stale", "token was refused")]
)
def test_a_missing_or_wrong_token(deploy, monkeypatch, token, cause):
    monkeypatch.setenv("HF_TOKEN", token)
    ran = deploy()
    assert (ran.status, ran.error.count("\n")) == (1, 1)
    assert cause in ran.error


@pytest.mark.parametrize(
    ("status", "message", "advice"),
    [
        (409, "Quota exceeded for nvidia-t4", "another --instance"),
        (400, "Quota exceeded for nvidia-t4", "another --instance"),
        (403, "Payment method required", "add a payment method"),
        (403, f"{TOKEN} lacks inference.endpoints.write", "manage Inference Endpoints"),
        (500, "Oops", "try again later"),
    ],
)
def test_a_refusal_is_one_sentence_and_a_rerun_finishes_the_job(hub, deploy, status, message, advice):
    hub.refusals["POST", "/endpoint/robin"] = (status, message)
    ran = deploy()
    assert (ran.status, ran.error.count("\n")) == (1, 1)
    assert advice in ran.error
    hub.refusals.clear()
    assert deploy().status == 0
    assert len(hub.repos[NAME]["commits"]) == 2


def test_a_failed_start_gives_its_cause_and_can_be_retried(hub, deploy, command):
    hub.starts = ["initializing", "failed"]
    ran = deploy()
    assert (ran.status, ran.error.count("\n")) == (1, 1)
    assert "ValueError: no model" in ran.error
    assert "is failed: Exit code 3" in command("endpoint", "status", "my-coach").out
    hub.starts = ["running"]
    assert deploy().status == 0


def test_a_start_that_never_ends(hub, deploy, monkeypatch):
    hub.starts = ["initializing"]
    monkeypatch.setattr(endpoint, "START_SECONDS", 0.5)
    assert "pause it if it is stuck" in deploy().error


def test_pause_resume_and_delete(hub, deploy, command):
    def state():
        return hub.endpoints[NAME]["status"]["state"]

    deploy()
    command("endpoint", "pause", "my-coach")
    assert state() == "paused"
    command("endpoint", "resume", "my-coach")
    assert state() == "running"
    command("endpoint", "pause", "my-coach")
    assert "and resume it" in deploy().out
    assert state() == "running"
    assert command("endpoint", "delete", "my-coach", typed="n\n").status == 1
    assert NAME in hub.endpoints
    command("endpoint", "delete", "my-coach", "--yes")
    assert (hub.endpoints, list(hub.repos)) == ({}, [NAME])
    assert "has no endpoint my-coach" in command("endpoint", "status", "my-coach").error


def test_rolling_back_steps_through_the_bundles_and_no_further(hub, deploy, command, bundle):
    def serving():
        return hub.endpoints[NAME]["model"]["revision"]

    for tokens in (10, 20, 30):
        edit(bundle, tokens)
        deploy()
    _, first, second, third = (commit for commit, _ in hub.repos[NAME]["commits"])
    for expected in (second, first):
        assert command("endpoint", "rollback", "my-coach").status == 0
        assert serving() == expected
    assert f"* {first[:8]}" in command("endpoint", "status", "my-coach").out
    assert "no bundle before this one" in command("endpoint", "rollback", "my-coach").error
    assert "no single commit" in command("endpoint", "rollback", "my-coach", "--to", "xyz").error
    command("endpoint", "rollback", "my-coach", "--to", second[:8])
    assert serving() == second
    deploy()
    assert serving() == third
