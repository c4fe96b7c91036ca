"""Draws a report: one panel for each measure."""

from pathlib import Path

from matplotlib.figure import Figure

from conversation.bench.suite.report import OURS, Report, short


def draw(report: Report, file: Path) -> None:
    compared = [measure for measure, runners in report.samples.items() if len(runners) > 1]
    measures = compared or list(report.samples)
    heights = [len(report.samples[measure]) for measure in measures]
    figure = Figure(figsize=(8, 0.6 + sum(0.45 + 0.28 * bars for bars in heights)), layout="constrained")
    figure.suptitle(f"{report.setup['model']} on {report.setup['hardware']}", fontsize=10, parse_math=False)
    panels = figure.subplots(len(measures), height_ratios=heights, squeeze=False)[:, 0]
    for panel, measure in zip(panels, measures, strict=True):
        runners = list(report.samples[measure])
        medians = [report.median(measure, runner) for runner in runners]
        colours = ["#1f6feb" if runner.startswith(OURS) else "#9aa4b2" for runner in runners]
        panel.bar_label(panel.barh(runners, medians, color=colours), list(map(short, medians)), padding=3)
        panel.set_title(f"{measure.name} ({measure.unit})", loc="left", fontsize=10, fontweight="bold")
        panel.invert_yaxis()
        panel.margins(x=0.12)
        panel.set_xticks([])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=150)
