from batchwell_service.cli.figures import write_figure_set
from tests.harness.pose_sets import write_yolo_copy


def entries(folder):
    write_figure_set(folder / "coco", photos=7)
    write_yolo_copy(folder / "coco", folder / "set")
    source = {"type": "yolo", "path": "set/data.yaml"}
    return {"yolo": {"source": source, "recipe": {"type": "topdown", "size": [64, 48]}}}
