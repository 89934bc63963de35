"""Regenerate docs/page.png, a screenshot of `divgen compare --html`. Needs Chromium on the PATH.

    python docs/make_page_picture.py

No model is involved. A small grammar generates the references, and random noise simulates two systems'
errors, so the screenshot illustrates the report and is no evidence about any method.
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

SUBJECTS = "baker sailor teacher child doctor painter farmer singer pilot gardener judge neighbour"
VERBS = "finds carries paints mends sells hides washes draws borrows opens wraps drops"
ADJECTIVES = "red old small heavy quiet bright wooden broken narrow golden damp empty"
OBJECTS = "box door lamp boat letter basket chair clock kettle ladder map violin window bicycle"
LOCATIONS = "river station market school bridge harbour garden tower mill library"


def sample_sentence(rng: random.Random) -> list[str]:
    """Return the words of a random sentence, with Zipf-distributed word choices from `rng`."""

    def sample_word(choices: str) -> str:
        words = choices.split()
        return rng.choices(words, [1 / rank**2 for rank in range(1, len(words) + 1)])[0]

    clauses = [
        f"the {sample_word(SUBJECTS)} {sample_word(VERBS)} a {sample_word(ADJECTIVES)} {sample_word(OBJECTS)}"
        + (f" near the {sample_word(LOCATIONS)}" if rng.random() < 0.5 else "")
        for _ in range(rng.choice([1, 1, 2, 2, 3, 4]))
    ]
    return f"{' , and '.join(clauses)} .".split()


def add_noise(rng: random.Random, words: list[str], repeat_probability: float) -> list[str]:
    """Substitute 20% of `words`, and repeat the last few after each with `repeat_probability`."""
    output: list[str] = []
    for word in words:
        output.append(rng.choice(OBJECTS.split()[:3]) if rng.random() < 0.2 else word)
        if rng.random() < repeat_probability:
            output += output[-rng.randint(1, 3) :] * rng.randint(1, 2)
    return output


def main() -> None:
    rng = random.Random(1)
    references = [sample_sentence(rng) for _ in range(500)]
    files = {"ref": references}
    for name, repeat_probability in (("toy-baseline", 0.04), ("toy-variant", 0.02)):
        for seed in range(3):
            files[f"{name}.{seed}"] = [add_noise(rng, words, repeat_probability) for words in references]
    screenshot_path = Path(__file__).resolve().with_name("page.png")
    with tempfile.TemporaryDirectory() as directory:
        for name, lines in files.items():
            Path(directory, name).write_text(
                "".join(" ".join(words) + "\n" for words in lines), encoding="utf-8"
            )
        arguments = "compare toy-baseline=toy-baseline.? toy-variant=toy-variant.? --ref ref --html page.html"
        options = "--metrics bleu repeat dist-2 length --words 0"
        divgen_command = [sys.executable, "-m", "divgen_fairseq", *arguments.split(), *options.split()]
        subprocess.run(divgen_command, cwd=directory, check=True)
        # Chromium's sandbox cannot start as root, as in a container; the page is generated locally.
        browser_command = ["chromium", "--headless", "--no-sandbox", "--disable-background-networking"]
        browser_command += ["--hide-scrollbars", "--window-size=1100,1115"]
        browser_command += [f"--user-data-dir={directory}/profile", f"--screenshot={screenshot_path}"]
        subprocess.run([*browser_command, Path(directory, "page.html").as_uri()], check=True)


if __name__ == "__main__":
    main()
