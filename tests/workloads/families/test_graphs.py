"""OGB's records, a user's SMILES, and the padded batches."""

import built_ins
import family_samples as samples
import numpy as np
import pytest
from models import as_numpy
from trials import FRAMEWORKS

from timetrial.common.errors import UsageError
from timetrial.datasets.graphs import batches, molecules


def chain(nodes, label=1.0):
    ends = np.stack((np.arange(nodes - 1), np.arange(1, nodes)), axis=1)
    return batches.Graph(
        np.full((nodes, 9), nodes % 7), np.ones((nodes - 1, 3)), ends, [label, np.nan]
    )


def test_records_become_algoperfs_batch(tmp_path):
    def record(graph):
        floats = {"node_feat": graph.nodes, "edge_feat": graph.bonds, "labels": graph.labels}
        return {"edge_index": graph.ends} | {name: np.float32(x) for name, x in floats.items()}

    for split in ("train", "validation"):
        path = tmp_path / f"ogbg/ogbg_molpcba/0.1.3/ogbg_molpcba-{split}.tfrecord-00000-of-00001"
        samples.write_records(path, map(record, (chain(2), chain(1, 0.0), chain(3))))
    data = samples.opened(samples.workload(tmp_path, "gnn", data=None), tmp_path).data
    batch = data.train.read_fixed(range(3))
    graphs = batch["inputs"]
    assert graphs._fields == (
        "nodes",
        "edges",
        "receivers",
        "senders",
        "globals",
        "n_node",
        "n_edge",
    )
    assert graphs.n_node.tolist() == [2, 1, 3, len(graphs.nodes) - 6]
    assert graphs.n_edge.tolist() == [2, 0, 4, len(graphs.edges) - 6]
    assert graphs.senders[:6].tolist() == [0, 1, 3, 4, 4, 5]
    assert graphs.receivers[:6].tolist() == [1, 0, 4, 5, 3, 4]
    assert {*graphs.senders[6:], *graphs.receivers[6:]} == {6} and not graphs.nodes[6:].any()
    assert batch["targets"].tolist() == [[1, 0], [0, 0], [1, 0], [0, 0]]
    assert batch["weights"].tolist() == [[True, False]] * 3 + [[False, False]]


def test_no_graph_is_dropped_and_all_ranks_agree_on_the_room():
    graphs = batches.Graphs(batches.as_arrays([chain(90), *[chain(3)] * 999]))
    usual, indices = graphs.read_fixed(range(8)), np.array([0] * 8 + [1] * 8)
    assert len(usual["inputs"].nodes) == len(graphs.read_fixed(range(1, 9))["inputs"].nodes) < 720
    large, small = (graphs.read_share(indices, indices, np.arange(n, n + 8), 2) for n in (0, 8))
    assert large["inputs"].n_node[:8].tolist() == [90] * 8
    assert large["inputs"].nodes.shape == small["inputs"].nodes.shape


@pytest.mark.slow
def test_jax_joins_the_devices_shares_into_one_graph():
    workload, indices = built_ins.build("b3db_gnn", "jax"), np.arange(6)
    model = workload.with_weights(built_ins.reference_weights(workload, 0))
    graphs = workload.task.synthetic(6).train
    one, two = (
        workload.model.preprocess(
            built_ins.as_given(workload, graphs.read_share(indices, indices, indices, n)), n
        )
        for n in (1, 2)
    )
    alone, joined = (as_numpy(built_ins.outputs_of(workload, model, batch)) for batch in (one, two))
    np.testing.assert_allclose(joined[[0, 1, 2, 4, 5, 6]], alone[:6], atol=1e-5)


def test_smiles_get_ogbs_features():
    graph = molecules.from_smiles("c1ccccc1[O-]", [])
    assert graph.nodes[0] == [5, 0, 3, 5, 1, 0, 1, 1, 1]
    assert graph.nodes[6] == [7, 0, 1, 4, 0, 0, 1, 0, 0]
    assert graph.bonds[0] == [3, 0, 1] and len(graph.ends) == 7


def test_unreadable_molecules_are_left_out_counted_and_listed(tmp_path):
    file, train = samples.workload(tmp_path, "gnn"), tmp_path / "own/train.csv"
    train.write_text(f"{train.read_text()}C(,1,0\nCCCl,0,1\nCN(C)(C)(C)C,1,1\n")
    data = samples.opened(file).data
    assert len(data.train) == 65 and data.train.place(64) == "train.csv, line 67"
    assert data.left_out == (
        "2 molecules that RDKit can't read: train.csv, line 66 ('C('), 68 ('CN(C)(C)(C)C').",
    )


def test_a_key_chooses_among_too_many_columns(tmp_path):
    samples.tables(tmp_path / "own", "num,smiles,sweet", lambda n: f"{n},{'C' * (n + 1)},{n % 2}")
    file = samples.workload(tmp_path, "gnn", {"outputs": 1})
    with pytest.raises(UsageError, match=r"They are 'num', 'sweet'. `data\.label`"):
        samples.opened(file)
    file.write_text(f'{file.read_text()}label = "Sweet"\n')
    data = samples.opened(file).data
    assert data.train.read_fixed(range(3))["targets"][:3, 0].tolist() == [0, 1, 0]
    assert data.left_out == ("1 column: 'num'.",)


def test_a_label_that_is_never_0_adds_no_perfect_precision(tmp_path):
    samples.tables(tmp_path / "own", "smiles,a,b", lambda n: f"{'C' * (n + 1)},{n % 2},1")
    targets, logits = np.array([[1, 1], [0, 1]]), np.array([[0.0, 0], [1, 1]])
    scores = {"targets": targets, "logits": logits, "weights": np.ones((2, 2)), "loss": np.ones(2)}
    figures = samples.opened(samples.workload(tmp_path, "gnn")).metrics(scores)
    assert figures["mean_average_precision"] == 0.5


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("CC,2,0", "line 66: alcohol is '2'"),
        ("CC,1", "line 66: the header has 3 cells and this row 2"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    file, train = samples.workload(tmp_path, "gnn"), tmp_path / "own/train.csv"
    train.write_text(f"{train.read_text()}{row}\n")
    with pytest.raises(UsageError, match=message):
        samples.opened(file)


def test_the_number_of_labels_must_be_the_models(tmp_path):
    with pytest.raises(UsageError, match=r"2 labels for each molecule, and `model\.outputs` is 3"):
        samples.opened(samples.workload(tmp_path, "gnn", {"outputs": 3}))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_micro_batches_are_refused(lab, framework, capsys):
    assert lab.run(framework, workload=samples.workload(lab.path, "gnn"), micro_batch_size=2) == 2
    assert "can't be split" in capsys.readouterr().err
