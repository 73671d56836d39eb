import random

import pytest

from benchmarks.convergence.trials import Text
from tests.support import micro


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    """A made-up language in which each word has three successors, so that context is worth learning."""
    # Of `random`, only random() is promised to stay the same between versions of Python.
    draw = random.Random(0).random

    def pick(options):
        return options[int(draw() * len(options))]

    words = ["".join(pick("bdfgklmnprst") + pick("aeiou") for _ in range(pick((1, 2, 3)))) for _ in range(60)]
    successors = {word: [pick(words) for _ in range(3)] for word in words}
    lines = []
    for _ in range(3000):
        line = [pick(words)]
        while len(line) < 12:
            line.append(pick(successors[line[-1]]))
        lines.append(" ".join(line) + ".\n")
    file = tmp_path_factory.mktemp("text") / "words.txt"
    file.write_text("".join(lines))
    return file


@pytest.fixture(scope="session")
def text(text_file):
    return Text.build([text_file], micro())
