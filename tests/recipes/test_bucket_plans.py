"""How buckets become steps: leftovers, ranks, length and resuming."""

import itertools

import numpy as np
import pytest

from batchwell import Loader
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.recipes.buckets.layout import Layout
from batchwell_service.recipes.buckets.options import BucketsOptions
from batchwell_service.recipes.buckets.sizes import cropped_share, is_enlarged
from tests.harness.batches import digests
from tests.harness.pictures import Stream, folder_entry, mixed_sizes, valid_rows, write_photos

ALL = list(range(60))


@pytest.fixture(scope="module")
def sixty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sixty")
    write_photos(folder / "images", mixed_sizes(60))
    return Stream(folder, folder_entry("buckets", density=48 * 48, factor=4))


def ranks(stream, world_size, batch_size=4, **arguments):
    each = [
        stream.tasks(batch_size, rank=rank, world_size=world_size, **arguments)
        for rank in range(world_size)
    ]
    return list(zip(*each, strict=True))


def flat(steps):
    return list(itertools.chain(*steps))


@pytest.mark.parametrize("world_size", [1, 4])
@pytest.mark.parametrize("same_shape", [True, False])
@pytest.mark.parametrize("leftovers", ["merge", "pad"])
@pytest.mark.parametrize("chance", [0, 0.5])
def test_each_picture_is_seen_once_in_equal_steps(sixty, world_size, same_shape, leftovers, chance):
    options = {"same_shape": same_shape, "leftovers": leftovers, "p_random_ratio": chance}
    for epoch in range(3):
        steps = ranks(sixty, world_size, epoch=epoch, options=options)
        assert valid_rows(flat(steps)) == ALL
        shapes = max(len({sixty.shape(task) for task in step}) for step in steps)
        assert (shapes == 1) == (same_shape or world_size == 1)
        if world_size > 1 or leftovers == "pad":
            assert {len(task.rows) for task in flat(steps)} == {4}


@pytest.mark.parametrize("same_shape", [True, False])
@pytest.mark.parametrize("how", [{"leftovers": "drop"}, {"leftovers": "merge"}])
def test_dropping_leaves_full_steps_and_other_rows_each_epoch(sixty, how, same_shape):
    # With no bound on the crop, merging leaves no bucket too small for a batch.
    arguments = {"options": how | {"same_shape": same_shape, "max_crop": 1}}
    arguments["drop_last"] = how["leftovers"] == "merge"
    epochs = [flat(ranks(sixty, 2, epoch=epoch, **arguments)) for epoch in range(2)]
    for tasks in epochs:
        assert all(task.valid == [True] * 4 for task in tasks)
        assert len(set(valid_rows(tasks))) == 4 * len(tasks) < 60
    assert valid_rows(epochs[0]) != valid_rows(epochs[1])


@pytest.mark.parametrize(
    ("world_size", "same_shape"), [(1, True), (2, True), (2, False), (3, False)]
)
def test_drop_last_pads_a_bucket_that_is_smaller_than_a_batch(tmp_path, world_size, same_shape):
    write_photos(tmp_path / "images", [(32, 32)] * 9 + [(64, 16), (16, 64)])
    entry = folder_entry("buckets", buckets=[[16, 16], [32, 8], [8, 32]], same_shape=same_shape)
    made = Stream(tmp_path, entry)
    for epoch in range(4):
        tasks = flat(ranks(made, world_size, epoch=epoch, drop_last=True))
        rows = valid_rows(tasks)
        assert {len(task.rows) for task in tasks} == {4}
        assert rows[-2:] == [9, 10] and len(rows) == len(set(rows))
        assert len(rows) == (11 if world_size == 3 else 10)  # a spare rank takes a leftover


def test_padded_steps_are_complete_so_drop_last_keeps_them(sixty):
    assert valid_rows(sixty.tasks(8, drop_last=True, options={"leftovers": "pad"})) == ALL


def test_an_epoch_that_would_be_dropped_whole_names_the_option(sixty):
    with pytest.raises(InvalidInput, match="leftovers: drop leaves out the rest"):
        sixty.tasks(50, options={"leftovers": "drop"})


def test_merging_and_shapes_of_their_own_each_save_steps_on_four_ranks(sixty):
    ways = [{"leftovers": "pad"}, {}, {"same_shape": False}]
    padded, merged, apart = (len(ranks(sixty, 4, options=options)) for options in ways)
    assert padded > merged >= apart == 4


def test_every_epoch_and_seed_has_the_same_length(sixty):
    assert len({len(sixty.tasks(8, epoch=number, seed=number)) for number in range(6)}) == 1


def test_a_subset_is_merged_within_itself(sixty):
    rows = list(range(59, 0, -3))
    tasks = sixty.tasks(4, subset_rows=rows, options={"max_crop": 1})
    assert valid_rows(tasks) == sorted(rows) and len(tasks) == 5


@pytest.mark.parametrize("leftovers", ["merge", "pad"])
def test_i6_four_squares_and_a_portrait_are_all_trained_on(tmp_path, leftovers):
    write_photos(tmp_path / "images", [(32, 32)] * 4 + [(48, 32)])
    made = Stream(tmp_path, folder_entry("buckets", density=1024, leftovers=leftovers))
    batches = made.batches(2, shuffle=True)
    assert sorted(flat(batch["index"][batch["valid"]] for batch in batches)) == [0, 1, 2, 3, 4]


def test_a_lone_picture_joins_a_full_bucket_so_that_drop_last_shows_it_too(tmp_path):
    write_photos(tmp_path / "images", [(32, 32)] * 4 + [(40, 32)])
    made = Stream(tmp_path, folder_entry("buckets", density=1024, factor=2))
    tasks = flat(made.tasks(2, epoch=epoch, drop_last=True) for epoch in range(8))
    assert set(valid_rows(tasks)) == {0, 1, 2, 3, 4}


def test_no_row_leaves_a_full_bucket_for_one_that_stays_too_small():
    sizes = np.array([(100, 100)] * 4 + [(100, 120), (100, 200)])
    layout = Layout(sizes, BucketsOptions.parse({"buckets": [[80, 80], [64, 96]]}, "test"))
    assert layout.regroup(np.arange(6), 4, 0, 0).tolist() == layout.buckets.tolist()
    assert sorted(np.bincount(layout.buckets)) == [1, 5]


@pytest.mark.parametrize("seed", range(40))
def test_merging_keeps_its_bounds_and_never_adds_a_step(seed):
    rng = np.random.default_rng(seed)
    sizes, batch = rng.integers(100, 700, (rng.integers(1, 200), 2)), int(rng.integers(1, 20))
    max_crop, upscale = [0, 0.1, 0.3, 1][seed % 4], seed % 8 < 4
    densities = [256**2] if seed % 3 else [128**2, 400**2]
    values = {"density": densities, "max_crop": max_crop, "upscale": upscale}
    layout = Layout(sizes, BucketsOptions.parse(values, "test"))
    before, after = layout.buckets, layout.regroup(np.arange(len(sizes)), batch, 0, 0)
    moved, shapes = before != after, layout.shapes[after]
    assert (cropped_share(sizes, shapes)[moved] <= max_crop + 1e-9).all()
    assert upscale or not is_enlarged(sizes, shapes).any()
    steps_before, steps = (np.ceil(np.bincount(each) / batch).sum() for each in (before, after))
    assert steps <= steps_before
    was_in_a_full_bucket = np.bincount(before)[before] >= batch
    assert (np.bincount(after)[after][was_in_a_full_bucket] >= batch).all()
    if upscale and len(densities) == 2:
        assert (abs(np.log(shapes.prod(1) / layout.shapes[before].prod(1))) < 0.7).all()
    elif upscale and max_crop == 1:
        assert steps == np.ceil(len(sizes) / batch)


def test_p_random_ratio_is_each_rows_chance_of_any_ratio():
    layout = Layout(
        np.full((13_000, 2), 300), BucketsOptions.parse({"p_random_ratio": 0.26}, "test")
    )
    first, second = (layout.regroup(np.arange(13_000), 1, 0, epoch) for epoch in (0, 1))
    square, *others = np.bincount(first)
    assert square == pytest.approx(13_000 * 0.76, rel=0.02)
    assert others == pytest.approx([260] * 12, rel=0.25)
    assert not np.array_equal(first, second)


def test_without_augmentation_no_ratio_is_random(sixty):
    random = sixty.tasks(4, options={"p_random_ratio": 1, "augment": False})
    assert [(t.rows, t.group) for t in random] == [(t.rows, t.group) for t in sixty.tasks(4)]


def test_checkpoints_rest_on_these_orders_and_signatures():
    number = np.arange(500)
    sizes = np.stack([200 + number * 37 % 401, 200 + number * 91 % 397], 1)
    found = []
    for values in ({}, {"p_random_ratio": 0.2}, {"resolution": 384, "upscale": False}):
        layout = Layout(sizes, BucketsOptions.parse(values, "test"))
        buckets = layout.regroup(number, 16, 7, 3).astype(np.int64)
        found.append(fingerprint(buckets, layout.signature())[:12])
    assert found == ["79711cdef215", "5e326a471cde", "5e2d08b9e383"]


def test_options_that_change_the_steps_change_the_fingerprint(sixty):
    changes = [{}, {"leftovers": "pad"}, {"leftovers": "drop"}, {"max_crop": 0.1}]
    changes += [{"same_shape": False}, {"p_random_ratio": 0.1}]
    plans = [sixty.pipeline.variant(change).plan_fingerprint for change in changes]
    assert len(set(plans)) == len(changes)
    assert sixty.pipeline.variant({"crop": "smart", "augment": False}).plan_fingerprint == plans[0]


def test_ranks_resume_mid_epoch_through_a_gateway(sixty, fleet):
    gateway = fleet.gateway(sixty.file, workers=1)
    options = {"same_shape": False, "p_random_ratio": 0.3}

    def loader(rank, batch_size=4, world_size=2, **overrides):
        settings = {"rank": rank, "world_size": world_size, "options": options | overrides}
        return Loader(gateway.grpc, "it", batch_size, **settings)

    with loader(1) as whole:
        epochs = []
        for epoch in range(2):
            length, batches = len(whole), list(whole)
            tasks = sixty.tasks(4, rank=1, world_size=2, epoch=epoch, options=options)
            assert length == len(batches)
            assert [batch["image"].shape[2:] for batch in batches] == list(map(sixty.shape, tasks))
            epochs.append(digests(batches))
    with loader(0) as first:
        digests(first, 3)
        state = first.state_dict()
    with loader(1) as resumed:
        resumed.load_state_dict(state)
        assert [digests(resumed), digests(resumed)] == [epochs[0][3:], epochs[1]]
    for other in (loader(0, 2, 4), loader(0, max_crop=0.1), loader(0, same_shape=True)):
        with other, pytest.raises(InvalidInput, match="strict=False"):
            other.load_state_dict(state)


def test_with_one_shape_a_position_holds_on_another_world_size(sixty):
    on_four = ranks(sixty, 4, batch_size=2)
    position = sum(sum(task.valid) for task in flat(on_four[:3]))
    on_one = sixty.tasks(8, position=position)
    assert [valid_rows([task]) for task in on_one] == [valid_rows(step) for step in on_four[3:]]
