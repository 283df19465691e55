"""`batchwell vocab`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from batchwell.wire.errors import InvalidInput
from batchwell_service.cli.flags import flag


def vocab(
    files: Annotated[
        list[Path], typer.Argument(metavar="CAPTIONS...", help="Text files, one caption a line.")
    ],
    output: Annotated[Path, flag("output", "The JSON file to write.", "-o")],
    min_count: Annotated[int, flag("min-count", "Rarer words become <unk>.", min=1)] = 4,
    encoding: Annotated[str, flag("encoding", "Of files without a byte order mark.")] = "utf-8",
) -> None:
    """Build a new word vocabulary for the captions recipe. It never replaces a file."""
    from batchwell_service.recipes.captions.vocabulary import SPECIAL, build_vocabulary
    from batchwell_service.sources.precomp import read_captions

    try:
        "a".encode(encoding)
    except LookupError:
        raise InvalidInput(f"--encoding is {encoding!r}; name one such as cp1252") from None
    if output.exists():
        raise InvalidInput(
            f"{output} exists, and trained models depend on its ids; choose another --output"
        )
    captions = [caption for file in files for caption in read_captions(file, encoding)]
    vocabulary = build_vocabulary(captions, min_count)
    if vocabulary["idx"] == len(SPECIAL):
        raise InvalidInput(
            f"no word occurs {min_count} times in {len(captions)} captions; lower --min-count"
        )
    try:
        with output.open("x") as file:
            file.write(json.dumps(vocabulary) + "\n")
    except OSError as error:
        raise InvalidInput(
            f"cannot write {output}: {error.strerror}; choose another --output"
        ) from None
    typer.echo(f"wrote {output}: {vocabulary['idx']} ids from {len(captions)} captions")
