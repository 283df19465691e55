from tests.harness.captions import precomp_entry, some_captions, write_precomp


def entries(folder):
    write_precomp(folder, some_captions(15), 5)
    return {
        "captions": precomp_entry(),
        "grouped_captions": precomp_entry(length_groups=3, dtype="float16"),
    }
