"""Draws the README's chart."""

from collections.abc import Iterator, Mapping
from html import escape

from benchmarks.job import TUNED, BenchmarkError
from benchmarks.results import JobResult

COMPARISONS = [
    ("scenes", TUNED, "Convert 256 scenes"),
    ("scenes", "Hugging Face datasets", "against Hugging Face datasets"),
    ("scenes", "LitData", "against LitData"),
    ("scenes", "Ray Data", "against Ray Data"),
    ("rows", TUNED, "Convert 12 million rows"),
    ("images", TUNED, "Convert 480,000 small images"),
    ("read-scenes", TUNED, "Read the scenes"),
    ("read-rows-shuffled", TUNED, "Read the rows, shuffled"),
    ("read-images-shuffled", TUNED, "Read the images, shuffled"),
]
WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT, TOP_MARGIN = 760, 225, 430, 34, 44
SHARDMILL_COLOUR, PEER_COLOUR = "#1f6feb", "#b6bec8"


def draw_chart(jobs: Mapping[str, JobResult]) -> str:
    rows = [
        (label, jobs[job].get_median("shardmill").seconds, jobs[job].get_median(peer).seconds)
        for job, peer, label in COMPARISONS
        if job in jobs
    ]
    if not rows:
        raise BenchmarkError("The results have none of the chart's jobs, such as scenes or rows.")
    return "\n".join(_generate_svg_lines(rows))


def _draw_text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(content)}</text>'


def _draw_bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="12" fill="{colour}"/>'


def _generate_svg_lines(rows: list[tuple[str, float, float]]) -> Iterator[str]:
    scale, height = (
        BAR_WIDTH / max(peer_seconds for *_, peer_seconds in rows),
        TOP_MARGIN + ROW_HEIGHT * len(rows) + 6,
    )
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
    yield ' font-family="sans-serif" font-size="12" fill="#24292f">'
    yield f'<rect width="{WIDTH}" height="{height}" fill="white"/>'
    for x, colour, name in (
        (LABEL_WIDTH, SHARDMILL_COLOUR, "shardmill"),
        (LABEL_WIDTH + 100, PEER_COLOUR, "tuned script or library"),
    ):
        yield _draw_bar(x, 12, 12, colour) + _draw_text(x + 18, 22, name)
    yield _draw_text(WIDTH - 10, 22, "our speed", 'text-anchor="end"')
    for row_index, (label, shardmill_seconds, peer_seconds) in enumerate(rows):
        y = TOP_MARGIN + ROW_HEIGHT * row_index
        yield _draw_text(LABEL_WIDTH - 10, y + 17, label, 'text-anchor="end" font-size="13"')
        for top, seconds, colour in (
            (y, shardmill_seconds, SHARDMILL_COLOUR),
            (y + 13, peer_seconds, PEER_COLOUR),
        ):
            yield _draw_bar(LABEL_WIDTH, top, seconds * scale, colour)
            yield _draw_text(
                LABEL_WIDTH + seconds * scale + 5, top + 10, f"{seconds:.1f} s", 'font-size="11"'
            )
        bold = 'text-anchor="end" font-size="14" font-weight="bold"'
        yield _draw_text(WIDTH - 10, y + 17, f"{peer_seconds / shardmill_seconds:.2f}x", bold)
    yield "</svg>\n"
