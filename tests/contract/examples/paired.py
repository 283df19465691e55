from tests.harness.image_sets import encoded, image_entry, jpeg, pattern, png, write_files


def entries(folder):
    for n in range(6):
        mask = encoded(pattern(seed=n).convert("L"))
        write_files(
            folder,
            {
                f"images/{n}.jpg": jpeg(n),
                f"masks/gt_{n}.png": mask,
                f"large/{n}.png": png(n, 96, 64),
            },
        )
    paired = {
        "mask": {"path": "masks", "pattern": "gt_*", "kind": "mask"},
        "large": {"path": "large", "kind": "image"},
    }
    recipe = {"crop": "random", "hflip": True, "with_transform": True}
    return {"pairs": image_entry("folder", "images", recipe, paired=paired) | {"cache": "4MB"}}
