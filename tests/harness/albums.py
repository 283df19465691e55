"""A folder of photos that grows, and a pipelines file beside it."""

from tests.harness.image_sets import png
from tests.harness.toy import write_pipelines


class Album:
    def __init__(self, folder, count=12):
        self.folder, self.count = folder, 0
        (folder / "photos").mkdir(parents=True)
        self.add(count)
        self.file = self.write()

    def add(self, count=4):
        """Their names come first, so every old photo gets another row."""
        for number in range(self.count, self.count + count):
            self.photo(number).write_bytes(png(number))
        self.count += count

    def photo(self, number):
        return self.folder / "photos" / f"{999 - number}.png"

    def entry(self, size=8, **more):
        recipe = {"type": "image", "size": size, "crop": "random_resized"}
        return {"source": {"type": "folder", "path": "photos"}, "recipe": recipe, **more}

    def write(self, size=8, /, **others):
        return write_pipelines(self.folder, **{"album": self.entry(size), **others})
