from tests.harness.pictures import folder_entry, write_photos


def entries(folder):
    write_photos(folder / "images", [(40 + 3 * number, 60 - number) for number in range(9)])
    return {
        "native": folder_entry("image", hflip=True),
        "cropped": folder_entry("image", size=32, crop="random_resized", mean=0.5, std=0.5),
    }
