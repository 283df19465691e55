import json

from tests.harness.image_sets import image_entry, jpeg, png, write_files


def entries(folder):
    write_files(
        folder / "pets", {f"{'cat' if n % 2 else 'dog'}/{n}.jpg": jpeg(n) for n in range(7)}
    )
    rows = [{"file_name": f"{n}.png", "text": f"number {n}", "score": n / 2} for n in range(3)]
    write_files(folder / "extra", {f"{n}.png": png(n, 20, 40) for n in range(4)})
    write_files(folder / "extra", {"metadata.jsonl": "\n".join(map(json.dumps, rows))})
    several = ["pets", {"path": "extra", "repeats": 2}]
    return {
        "pets": image_entry("folder", "pets"),
        "several": image_entry("folder", several, {"crop": "random"}),
    }
