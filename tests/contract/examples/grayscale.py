from tests.harness.image_sets import image_entry, png, write_files


def entries(folder):
    write_files(folder, {f"images/{n}.png": png(n) for n in range(5)})
    transforms = [{"type": "grayscale", "p": 0.5}]
    return {"grayscale": image_entry("folder", "images") | {"transforms": transforms}}
