"""Rows as text, one line each, so that they can be printed as they come."""

from lightx2v_xpu.bench.figures import Figures, Row

_LINE = "{:<26}{:<22}{:<14}{:<11}{:>9} {:>5}{:>9}  {:<10}{:>9}{:>8}  {:<17} {:<12} {}"
HEADER = _LINE.format(
    *("case", "BxLqxLkxHxD", "inputs", "back end", "ms", "+-", "TFLOP/s"),
    *("against", "ms", "ratio", "error, theirs", "MB, theirs", ""),
).rstrip()


def _digits(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _spread(figures: Figures) -> str:
    return f"{(figures.ms_p90 - figures.ms_p10) / 2 / figures.ms:.0%}"


def _notes(row: Row) -> list[str]:
    case, served = row.case, row.served
    notes: list[str] = [case.mask] if case.mask else []
    if case.tolerance:
        notes.append(f"tolerance {case.tolerance:g}")
    if case.tolerance and "density" in served:
        notes.append(f"{served['density']:.0%} of blocks, {served['precision']}")
    for other in row.others:
        if other.name == "matmul" and other.tflops and row.subject.tflops:
            notes.append(f"{row.subject.tflops / other.tflops:.0%} of matmul's {_digits(other.tflops)}")
        else:
            error = "" if other.error is None else f" (error {other.error:.1e})"
            notes.append(f"{other.ms / row.subject.ms:.2f}x {other.name}{error}")
    return [*notes, *filter(None, [served.get("reason")])]


def line(row: Row) -> str:
    case, ours, theirs = row.case, row.subject, row.baseline
    return _LINE.format(
        f"{case.name}: {ours.name}" if case.kind == "step" else case.name,
        "x".join(map(str, (case.batch, case.queries, case.keys, case.heads, case.head_dim))) + " ",
        f"{case.dtype} {'synth.' if case.inputs == 'video' else 'normal'}",
        row.served["backend"],
        *(_digits(ours.ms), _spread(ours), _digits(ours.tflops)),
        *(theirs.name, _digits(theirs.ms), f"{row.ratio:.2f}x"),
        f"{ours.error:.1e}, {theirs.error:.1e}",
        f"{_digits(ours.peak_mb)}, {_digits(theirs.peak_mb)}",
        "; ".join(_notes(row)),
    ).rstrip()
