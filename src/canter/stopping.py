"""When a run stops before its budget: at a target, or on a plateau."""

from collections.abc import Mapping, Sequence

from canter.options import Options


def stop_reason(rows: Sequence[Mapping[str, float]], options: Options) -> str | None:
    """`target`, `plateau` or None. It follows from the metrics alone, so a resumed run agrees."""
    sign, key = options.sign, options.monitored
    scores = [sign * row[key] for row in rows if key in row]
    if scores and options.stop_at is not None and scores[-1] >= sign * options.stop_at:
        return "target"
    best = 0
    for place, score in enumerate(scores):
        best = place if score > scores[best] + options.min_gain else best
    return "plateau" if options.patience and len(scores) - 1 - best >= options.patience else None
