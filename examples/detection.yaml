# DATA is a folder with train2017/, val2017/ and annotations/, as COCO has them.
pipelines:
  train:
    source:
      type: coco
      annotations: ${DATA}/annotations/instances_train2017.json
      images: ${DATA}/train2017
    recipe: {type: detection}
  val:
    source:
      type: coco
      annotations: ${DATA}/annotations/instances_val2017.json
      images: ${DATA}/val2017
    recipe: {type: detection, augment: false}
