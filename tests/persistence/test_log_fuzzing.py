"""The log's parser and its replay refuse what they cannot use, and fail in no other way."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.persistence.log_mutations import fuzz_frames, fuzz_replay


@given(st.binary(max_size=200))
def test_any_bytes_are_parsed_or_refused(data):
    fuzz_frames(data)


@settings(max_examples=250)
@given(st.binary(min_size=48, max_size=48))
def test_altered_records_with_valid_checksums_are_replayed_or_refused(data):
    fuzz_replay(data)
