from batchwell_service.cli.figures import write_figure_set
from tests.harness.batches import coco_entry


def entries(folder):
    write_figure_set(folder, photos=5)
    return {
        target: coco_entry(".", type="topdown", target=target, size=[64, 48], color_probability=0.5)
        for target in ("udp", "simcc")
    }
