"""Amounts as people read them."""


def size_text(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def link_text(bytes_per_s: float) -> str:
    """In the unit that internet connections are sold by."""
    megabits = 8 * bytes_per_s / 1e6
    return f"{megabits:,.{0 if megabits >= 100 else 1 if megabits >= 1 else 2}f} Mbit/s"


def count_text(count: float) -> str:
    rounded = float(f"{count:.3g}")
    for scale, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if rounded >= scale:
            return f"{rounded / scale:g}{suffix}"
    return f"{count:.0f}"


def duration_text(seconds: float) -> str:
    for scale, unit in ((86_400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * scale:
            return f"{seconds / scale:,.0f} {unit}"
    return f"{seconds:.0f} s"
