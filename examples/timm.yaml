# DeiT's augmentation, for train_timm.py. DATA holds train/ and val/, each with a folder for every class.
pipelines:
  train:
    source: {type: folder, path: "${DATA}/train"}
    recipe: &recipe
      type: image
      size: 224
      resize: 256  # for validation
      crop: random_resized
      interpolation: bicubic
      hflip: true
      mean: [0.485, 0.456, 0.406]
      std: [0.229, 0.224, 0.225]
    transforms:
      - {type: rand_augment, ops: 2, magnitude: 9, magnitude_std: 0.5}
      - {type: random_erasing, p: 0.25, value: random}
      - {type: mixup_cutmix, mixup_alpha: 0.8, cutmix_alpha: 1.0, label_smoothing: 0.1}
  val:
    source: {type: folder, path: "${DATA}/val"}
    recipe: {<<: *recipe, augment: false}
