from tests.harness.image_sets import image_entry, png, write_files


def entries(folder):
    write_files(folder, {f"images/{n}.png": png(n) for n in range(5)})
    entry = {"type": "library", "factory": "tests.harness.vision:make_v2", "when": "augment"}
    entry["args"] = {"name": "RandomPosterize", "bits": 3}
    return {"library": image_entry("folder", "images") | {"transforms": [entry]}}
