"""The share of real captions whose word tokens equal those of nltk.word_tokenize.

Needs BATCHWELL_TEST_DATA, and nltk with its Punkt data (NLTK_DATA). It downloads nothing.
"""

import sys
import time

import nltk

from batchwell_service.recipes.captions.words import words
from batchwell_service.sources.precomp import read_captions
from tests.harness.batches import real_data


def main() -> None:
    if not (data := real_data()):
        sys.exit("set BATCHWELL_TEST_DATA to the folder that holds captions/")
    files = sorted(data.glob("captions/*/*_caps.txt"))
    captions = [caption for file in files for caption in read_captions(file, "utf-8")]
    started = time.process_time()
    ours = [words(caption) for caption in captions]
    halfway = time.process_time()
    theirs = [[token.lower() for token in nltk.word_tokenize(caption)] for caption in captions]
    ratio = (time.process_time() - halfway) / (halfway - started)
    differing = [each for each in zip(captions, ours, theirs, strict=True) if each[1] != each[2]]
    for caption, mine, other in differing:
        print(f"{caption}\n  ours: {' '.join(mine)}\n  nltk: {' '.join(other)}")
    same = len(captions) - len(differing)
    print(
        f"nltk {nltk.__version__}: {same} of {len(captions)} captions in {len(files)} files are "
        f"identical ({same / len(captions):.3%}); nltk takes {ratio:.1f}x the CPU time"
    )


if __name__ == "__main__":
    main()
