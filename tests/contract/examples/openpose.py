from batchwell_service.cli.figures import write_figure_set
from tests.harness.batches import coco_entry


def entries(folder):
    write_figure_set(folder, photos=9)
    return {"openpose": coco_entry(".", size=96)}
