"""Values that change as training goes on."""


def linear(start: float, end: float, step: float, duration: float) -> float:
    """Go from `start` at step 0 to `end` at step `duration`, and stay there."""
    if step >= duration:
        return end
    return start + (end - start) * step / duration
