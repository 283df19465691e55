from tests.harness.pictures import folder_entry, mixed_sizes, write_photos


def entries(folder):
    write_photos(folder / "images", mixed_sizes(14), caption="a, b, c, d")
    chances = {"hflip": True, "shuffle_tags": True, "caption_dropout": 0.2}
    return {
        "merged": folder_entry("buckets", density=1024, crop="smart", **chances),
        "padded": folder_entry("buckets", resolution=48, factor=8, leftovers="pad"),
    }
