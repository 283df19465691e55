from tests.harness.captions import write_tokenizer
from tests.harness.image_sets import image_entry, png, write_files

PLAIN = ["affine", "color_jitter", "gaussian_blur", "grayscale", "jpeg", "noise", "rand_augment"]
PLAIN += ["random_erasing", "rotate90", "solarize", "trivial_augment", "vflip"]


def entries(folder):
    write_files(folder, {f"images/{n % 2}/{n}.png": png(n) for n in range(5)})
    write_files(folder, {f"images/{n % 2}/{n}.txt": "a dog" for n in range(5)})
    each = [{"type": name, "p": 0.5} for name in PLAIN]
    tokenize = {"type": "tokenize", "tokenizer": write_tokenizer(folder).name, "max_length": 4}
    transforms = [*each, {"type": "one_of", "transforms": each}, tokenize, {"type": "mixup_cutmix"}]
    views = [{"transforms": each}, {"count": 2, "size": 8, "crop": "random_resized"}]
    return {
        "transforms": image_entry("folder", "images") | {"transforms": transforms},
        "views": image_entry("folder", "images", {"views": views}) | {"transforms": each[:2]},
    }
