from tests.harness.object_sets import write_objects


def entries(folder):
    recipe = {"type": "detection", "size": [48, 64], "masks": True, "keypoints": True}
    entry = {"source": write_objects(folder), "recipe": recipe | {"mosaic": 0.5}}
    return {"objects": entry | {"transforms": [{"type": "affine", "degrees": 20, "p": 0.5}]}}
