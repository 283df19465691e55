from tests.harness.image_sets import image_entry, jpeg, write_files
from tests.harness.tables import hugging_face, write_table


def entries(folder):
    pictures = [jpeg(n, 32 + 16 * (n % 2)) for n in range(8)]
    write_files(folder / "photos", {f"{n}.jpg": each for n, each in enumerate(pictures)})
    lines = (f"{n}.jpg,{'cat' if n % 3 else 'dog'},{n / 2}\n" for n in range(8))
    write_files(folder, {"labels.csv": "file,label,score\n" + "".join(lines)})
    inside = hugging_face(pictures, [0, 1] * 4, ["emu", "cat"], text=list("abcdefgh"))
    write_table(folder / "set.parquet", inside, rows=3)
    write_table(folder / "set.arrow", inside, rows=3)
    sources = [
        {"weight": 2, "type": "table", "path": "set.parquet"},
        {"weight": 1, "type": "folder", "path": "photos"},
    ]
    return {
        "csv": image_entry("table", "labels.csv", images="photos")
        | {"where": "score > 0", "balance": "label"},
        "arrow": image_entry("table", "set.arrow"),
        "rows": {"source": {"type": "table", "path": "labels.csv"}},
        "mixed": {
            "source": {"type": "mix", "sources": sources},
            "recipe": {"type": "buckets", "buckets": [[16, 16], [16, 24]]},
            "cache": "4MB",
        },
    }
