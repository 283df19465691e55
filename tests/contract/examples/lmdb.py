from tests.harness.image_sets import image_entry, png, write_lmdb


def entries(folder):
    write_lmdb(folder / "faces.lmdb", {f"{n:08d}": png(n) for n in range(7)})
    return {"lmdb": image_entry("lmdb", "faces.lmdb", {"hflip": True})}
