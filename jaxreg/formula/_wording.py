"""A failed fit's message, which speaks of `X` and of options that a formula does not have."""

_REWORDINGS = {
    " of X is": " is",
    " of X,": ",",
    'Centre the data before they become float32, pass columns="independent"': (
        "Use center() or poly() in its term, take that term out"
    ),
    ' pass columns="independent",': "",
    "Drop it,": "Take its term out of the formula,",
    "Drop one of them,": "Take one of their terms out of the formula,",
    "or the intercept: intercept=False, or 0 + in a formula": "or the intercept: write 0 +",
    "or strengthen the prior": (
        "or give the column a larger precision in the prior. For an empty cell or a nested factor, "
        "a fit without prior= leaves such columns out"
    ),
}


def of_formulas(message: str) -> str:
    for of_arrays, reworded in _REWORDINGS.items():
        message = message.replace(of_arrays, reworded)
    return message
