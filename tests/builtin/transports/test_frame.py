"""The frame parser and the codec, on any bytes."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from isal.isal_zlib import crc32

from uniorch.builtin.transports.compression import Codec
from uniorch.builtin.transports.frame import CHECKED, CorruptFrameError, FrameReader, Header, pack_header
from uniorch.tccl.transport import ENVELOPE_BYTES, MAX_PAYLOAD_BYTES

NUMBERS = st.integers(0, 2**64 - 1)
ENVELOPES = st.binary(min_size=ENVELOPE_BYTES, max_size=ENVELOPE_BYTES)
CUTS = st.lists(st.integers(1, 200), min_size=1, max_size=5)


@st.composite
def frames(draw):
    payload = draw(st.binary(max_size=300))
    size = len(payload)
    return Header(CHECKED, 1, size, size, draw(NUMBERS), draw(NUMBERS), crc32(payload), draw(ENVELOPES)), payload


def wire(sent):
    return bytearray(b"".join(pack_header(header) + payload for header, payload in sent))


def parse(stream, cuts):
    def place(header):
        assert header.wire_bytes <= header.message_bytes <= MAX_PAYLOAD_BYTES
        return memoryview(bytearray(header.wire_bytes))

    reader, turn = FrameReader(place), 0
    while stream:
        turn += 1
        if turn % 3 == 0:
            reader.move_payload()
        count = min(cuts[turn % len(cuts)], len(reader.space), len(stream))
        reader.space[:count], stream = stream[:count], stream[count:]
        if frame := reader.filled(count):
            yield frame[0], bytes(frame[1])


@given(st.lists(frames(), max_size=4), CUTS)
def test_frames_come_back_however_the_stream_is_cut(sent, cuts):
    assert list(parse(wire(sent), cuts)) == sent


@given(st.lists(frames(), min_size=1, max_size=4), CUTS, st.integers(0), st.integers(1, 255))
def test_a_changed_byte_is_always_noticed_and_only_whole_frames_come_before(sent, cuts, place, flip):
    stream, received = wire(sent), []
    stream[place % len(stream)] ^= flip
    with pytest.raises(CorruptFrameError):
        for frame in parse(stream, cuts):
            received.append(frame)
    assert len(received) < len(sent) and received == sent[: len(received)]


@given(st.binary(min_size=100, max_size=400), CUTS)
def test_noise_is_never_a_frame(noise, cuts):
    with pytest.raises(CorruptFrameError):
        next(parse(noise, cuts))


@given(st.integers(0, 255), st.integers(0, 255), st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1))
def test_a_header_with_a_good_checksum_cannot_claim_unbounded_memory(flags, item_bytes, wire_bytes, message_bytes):
    header = Header(flags, item_bytes, wire_bytes, message_bytes, 1, 0, 0, b"")
    try:
        list(parse(pack_header(header), [1000]))
    except CorruptFrameError:
        return
    assert wire_bytes <= message_bytes <= MAX_PAYLOAD_BYTES


@given(st.binary(min_size=1, max_size=40), st.sampled_from([1, 2, 4, 8, 16]), st.integers(0), st.integers(1, 255))
def test_the_codec_is_lossless_and_damage_stays_inside_the_message(pattern, item_bytes, place, flip):
    message, codec = pattern * item_bytes * 200, Codec()
    packed, out = bytearray(codec.compress(memoryview(message), item_bytes)), bytearray(len(message))
    codec.expand(memoryview(packed), item_bytes, memoryview(out))
    assert out == message
    packed[place % len(packed)] ^= flip
    with contextlib.suppress(CorruptFrameError):
        codec.expand(memoryview(packed), item_bytes, memoryview(out))
