"""The manual's code with smaller counts, so that it runs in seconds."""

import ast

STEPS = 256
_OF_A_SWEEP = {"steps": STEPS, "seeds": 1, "trials": 1}
_ALWAYS = {
    "train": {"--steps": STEPS, "--checkpoint-every": STEPS, "--eval-horizon": 20},
    "sweep": {"--workers": 1},
    "robustness": {"--attack-steps": STEPS, "--episodes": 1},
    "discover": {"--max-frames": 10_000, "--video-frames": 2},
}
_IF_IT_HAS = {
    "--seeds": {"--seeds": 1, "--workers": 1},
    "awac": {"--cloning-steps": 8, "--offline-steps": 8},
}


def python(text):
    """A count of 10,000 or more becomes a hundredth of itself, so that counts keep their order."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and type(node.value) is int and node.value >= 10_000:
            node.value //= 100
        if isinstance(node, ast.keyword) and node.arg == "seeds":
            node.value = ast.copy_location(ast.Constant(1), node.value)
    return tree


def command(words):
    """The arguments of `rollwright`, with some flags added or replaced."""
    flags = dict(_ALWAYS.get(words[0], {}))
    if words[0] == "train" and "--tasks" not in words:
        flags["--eval-every"] = STEPS
    for word in words:
        flags |= _IF_IT_HAS.get(word, {})
    words = list(words)
    for flag, value in flags.items():
        at = words.index(flag) if flag in words else len(words)
        words[at : at + 2] = flag, str(value)
    return words


def sweep(values):
    """One short run of each algorithm, at the last point of each grid."""
    if not isinstance(values, dict):
        return values
    shrunk = {key: _OF_A_SWEEP.get(key) or sweep(value) for key, value in values.items()}
    if "grid" in values:
        shrunk["grid"] = {key: choices[-1:] for key, choices in values["grid"].items()}
    return shrunk
