import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from uniorch.core.cluster import ClusterFile
from uniorch.core.errors import InputError
from uniorch.core.job import Job, JobFile
from uniorch.rpc.convert import job_from_message, job_to_message

JOB = """\
model: org/model  # café
data: corpus.jsonl
global_batch_size: 16
optimizer:
  name: adamw
  lr: 0.0001
layout:
  - samples: 16
    stages:
      - {layers: 2, devices: [local/0]}
"""


def read(tmp_path, content, kind=Job):
    path = tmp_path / "file.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return kind.from_file(path)


@pytest.mark.parametrize(
    "content",
    [
        JOB.encode("utf-8-sig"),
        JOB.encode("utf-16"),
        JOB.encode("cp1252"),
        JOB.replace("\n", "\r\n"),
        "---\n\n" + JOB.replace("\n", "  \n\n") + "---\n",
        JOB.replace(": ", ":\xa0").replace("  name", "\xa0\xa0name"),
        JOB.replace("0.0001", "1e-4"),
        JOB.replace("0.0001", '"1E-4"').replace("16", "16.0"),
        JOB.replace("adamw", "AdamW").replace("global_batch_size", "Global-Batch-Size"),
        JOB + "shuffle: Yes\nseed:\n",
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == read(tmp_path, JOB)


def test_json_with_tabs(tmp_path):
    job = read(tmp_path, JOB)
    assert read(tmp_path, json.dumps(job.model_dump(exclude={"source"}), indent="\t")) == job


def test_the_byte_tokenizer_in_any_letter_case(tmp_path):
    assert read(tmp_path, JOB + "tokenizer: Bytes").tokenizer == "bytes"


@pytest.mark.parametrize(
    ("file", "extra", "name"), [("sweep.yaml", "", "sweep"), ("job.yaml", "", "tuning"), ("a.yaml", "name: b", "b")]
)
def test_a_job_is_named_after_its_file(tmp_path, file, extra, name):
    (tmp_path / "tuning").mkdir()
    (path := tmp_path / "tuning" / file).write_text(JOB + extra)
    assert Job.from_file(path).name == name


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "org/model").mkdir(parents=True)
    job = read(tmp_path, JOB)
    assert (job.model, job.data) == (str(tmp_path / "org/model"), str(tmp_path / "corpus.jsonl"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JOB + "stpes: 3", r":11: stpes: unknown key; did you mean 'steps'"),
        (JOB.replace("lr:", "lrr:"), r":6: optimizer\.lrr: unknown key; did you mean 'lr'"),
        (JOB.replace("layers: 2", "layers: two"), r":10: layout\[0\]\.stages\[0\]\.layers: .*integer, found 'two'"),
        (JOB + "steps: true", r":11: steps: expected a number"),
        (JOB + "steps: 0", r":11: steps: should be greater than or equal to 1"),
        (JOB.replace("0.0001", ".nan"), r":6: optimizer\.lr: should be a finite number"),
        (JOB + "precision: fp8", r"precision: should be 'auto', 'fp32', 'bf16' or 'fp16'"),
        (JOB.replace("global_batch_size: 16\n", ""), r"global_batch_size: is missing"),
        (JOB + "data: other.txt", r":11: found duplicate key.*keep one"),
        ("// My job\n" + JOB, r":2: .*start comments with #"),
        (JOB + "DATA: other.txt", r"'data' is given twice"),
        (JOB.replace("  name", "\tname"), r":5: .*indent with spaces"),
        (JOB.replace("org/model", "./missing"), r"model: there is no folder"),
        (JOB + "factory: a.py:f", r"model: does not go with 'factory'"),
        (JOB + "name: !!python/object/apply:os.getcwd []", r":11: could not determine a constructor"),
        ("", r"the file is empty"),
        ("- a", r"does not hold 'key: value' lines"),
        ("a: &a [*a]", r"expands to more than"),
        ("#" * (2 << 20), r"larger than the limit of 1 MiB"),
    ],
    ids=lambda value: value[-24:],
)
def test_an_error_names_the_file_line_and_field(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as raised:
        read(tmp_path, content)
    assert str(raised.value).startswith(str(tmp_path / "file.yaml"))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[{name: a, devices: [{chip: cpu, throttle: 33}]}]", r"devices\[0\]\.throttle: should be less than or equal"),
        ("[{name: a, devices: [{chip: h100, throttle: 0.5}]}]", r"needs 'chip: cpu'"),
        ("[{name: a, devices: [{chip: cpu}]}, {name: a, devices: [{chip: cpu}]}]", r"'a' is given twice"),
        ("[{name: ../a, devices: [{chip: cpu}]}]", r"nodes\[0\]\.name: '../a' is not a node name"),
        ("[{name: a, count: 9000, devices: [{chip: cpu, count: 8}]}]", r"exceed the limit of 16,384"),
    ],
)
def test_cluster_file_errors(tmp_path, nodes, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, f"nodes: {nodes}", ClusterFile)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["samples", "stages", "dp", "lr", "devices", "rank"]), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from(sorted(JobFile.model_fields)), VALUES, max_size=2))
def test_any_settings_are_refused_in_words_or_survive_the_wire(changes):
    try:
        job = Job.from_dict({"model": "org/model", "global_batch_size": 4, **changes})
    except InputError as error:
        assert str(error).startswith("job: ")
    else:
        assert job_from_message(job_to_message(job)) == job


@given(st.binary(max_size=60) | st.text("ab:-[]{},&*!|>'\"#\n\t 1.", max_size=40).map(str.encode))
def test_any_bytes_are_refused_in_words(tmp_path, content):
    with pytest.raises(InputError, match=r"file\.yaml"):
        read(tmp_path, content)


def test_every_key_of_the_job_file_is_in_the_contract(tmp_path):
    job = read(tmp_path, JOB + "lora: {targets: [q_proj]}\nshuffle: false\ncheckpoint_every: 0\n")
    fields = set(job_to_message(job).DESCRIPTOR.fields_by_name)
    forms = {"replica_layout", "even_layout", "data_sources", "eval_data_sources"}
    assert fields == set(Job.model_fields) - {"layout"} | forms
    assert job_from_message(job_to_message(job)) == job
