from tests.harness.image_sets import image_entry, jpeg, tar_bytes, write_files


def entries(folder):
    for shard in range(2):
        numbers = range(4 * shard, 4 * shard + 4)
        files = {f"{n}.jpg": jpeg(n) for n in numbers} | {f"{n}.txt": f"{n}!" for n in numbers}
        write_files(folder, {f"shards/{shard}.tar": tar_bytes(files)})
    return {"tar": image_entry("tar", "shards/*.tar", {"crop": "random"})}
