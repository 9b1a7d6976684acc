"""The rules by which a test may start."""

from ci_gpu.model.units import NS_PER_S
from ci_gpu.packing.bookings import Bookings, LedgerMember
from ci_gpu.packing.feed import PublishedDevice, Readings
from ci_gpu.packing.masks import rotation_count

CARD = PublishedDevice("GPU-0", ["0"], capacity_bytes=80)
READINGS = Readings(devices=[CARD])


def member(bookings, state, booked=0, held=0, since_ns=0):
    slot = str(len(bookings.members))
    made = bookings.members[slot] = LedgerMember.new(slot, 1)
    vars(made).update(state=state, booked_bytes=[booked], held_bytes=[held], since_ns=since_ns, uses=[True])
    return made


def test_a_small_test_passes_a_large_one_only_while_that_would_still_fit_beside_it():
    bookings = Bookings()
    in_the_way = member(bookings, "running", 30, since_ns=1)
    large = member(bookings, "waiting", 60, since_ns=2)
    member(bookings, "running", 15, since_ns=3)
    assert bookings.may_start(member(bookings, "waiting", 5, since_ns=4), READINGS, 9)
    assert not bookings.may_start(member(bookings, "waiting", 6, since_ns=5), READINGS, 9)
    assert not bookings.may_start(large, READINGS, 9)
    in_the_way.state = "idle"
    assert bookings.may_start(large, READINGS, 9)


def test_a_test_that_an_idle_process_leaves_no_room_waits_for_it_to_leave_but_not_for_ever():
    bookings = Bookings()
    member(bookings, "idle", held=30)
    large = member(bookings, "waiting", 60)
    assert not bookings.may_start(large, READINGS, NS_PER_S)
    assert bookings.may_start(large, READINGS, 11 * NS_PER_S)
    assert bookings.may_start(member(bookings, "waiting", 40, since_ns=1), READINGS, NS_PER_S)


def test_of_two_that_block_each_other_the_first_goes():
    bookings = Bookings()
    first, second = (member(bookings, "waiting", 60, held=30, since_ns=at) for at in (1, 2))
    assert [bookings.may_start(each, READINGS, 9) for each in (first, second)] == [True, False]


def test_a_test_is_taken_for_blocked_only_by_a_reading_from_after_memory_was_freed():
    bookings = Bookings(freed_ns=5)
    first, _ = (member(bookings, "waiting", 60, held=30, since_ns=at) for at in (6, 7))
    old, new = (Readings(devices=[CARD._replace(read_ns=read_ns)]) for read_ns in (4, 8))
    assert not bookings.may_start(first, old, 9)
    assert bookings.may_start(first, new, 9)
    assert bookings.may_start(first, old, 11 * NS_PER_S)


def test_a_neighbour_is_not_forgotten_while_a_test_uses_less_than_it_booked():
    bookings = Bookings()
    worker = member(bookings, "idle", held=1)
    bookings.apply_readings([CARD._replace(used_bytes=31, read_ns=1)])
    worker.state, worker.booked_bytes = "running", [40]
    bookings.apply_readings([CARD._replace(used_bytes=33, read_ns=2)])
    assert bookings.others_bytes == {"GPU-0": 30}
    bookings.apply_readings([CARD._replace(used_bytes=50, read_ns=3, holders={worker.identity: 45})])
    assert (bookings.others_bytes, worker.claimed_bytes(0)) == ({"GPU-0": 5}, 45)


def test_a_reading_from_before_memory_was_freed_shows_no_neighbour():
    bookings = Bookings(freed_ns=5)
    bookings.apply_readings([CARD._replace(used_bytes=60, read_ns=4)])
    assert not bookings.others_bytes


def test_an_exclusive_device_waits_for_the_process_that_has_used_it_to_leave():
    readings = Readings(devices=[CARD._replace(is_exclusive=True)])
    bookings = Bookings()
    first, second = (member(bookings, "waiting", 1, since_ns=at) for at in (1, 2))
    bookings.start(first, readings)
    assert not bookings.may_start(second, readings, 9)
    first.state = "idle"
    assert not bookings.may_start(second, readings, 9)
    del bookings.members[first.identity]
    assert bookings.may_start(second, readings, 9)


def test_a_container_with_only_some_of_the_gpus_keeps_its_mask():
    readings = Readings(devices=[CARD] * 3, mask_variable="CUDA_VISIBLE_DEVICES", can_rotate=True)
    counts = [
        rotation_count(readings, {"NVIDIA_VISIBLE_DEVICES": given}) for given in ("all", "4,5,6", "1,2")
    ]
    assert counts == [3, 3, 1]
