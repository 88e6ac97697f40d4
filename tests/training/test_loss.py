import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from boxwright.errors import InputError
from boxwright.training import YoloLoss
from boxwright.training.arcs import ARCS
from boxwright.training.boxes import box_iou, corners, shape_iou
from tests.support import ROOT, golden_cases

GOLDEN = ROOT / "tests/golden/yolo_loss"
ANCHORS, STRIDES = [[[60, 80], [90, 50]], [[10, 14], [25, 20]]], [32, 16]


def load(path, **changes):
    case = np.load(path)
    levels = range(len(case["strides"]))
    settings = {
        "arc": str(case["arc"]),
        "reduction": str(case["red"]),
        "matching": "all" if case["use_all_anchors"] else "best",
        "match_every_target": False,
        "objectness_from_iou": bool(case["giou_flag"]),
    }
    names = ("iou_threshold", "box_gain", "obj_gain", "cls_gain", "obj_pos_weight", "cls_pos_weight", "focal_gamma")
    keys = ("iou_t", "giou", "obj", "cls", "obj_pw", "cls_pw", "fl_gamma")
    settings.update({name: float(case[f"hyp_{key}"]) for name, key in zip(names, keys, strict=True)})
    loss = YoloLoss([case[f"anchors_{n}"] for n in levels], case["strides"], int(case["nc"]), **{**settings, **changes})
    return loss, [torch.tensor(case[f"p_{n}"], requires_grad=True) for n in levels], torch.tensor(case["targets"]), case


def mended_default_terms(case):
    """Objectness and class terms of the default arcs under `sum`, written plainly from the golden matches."""

    def bce(logits, wanted, weight):
        chance = logits.sigmoid()
        plain = -weight * wanted * chance.log() - (1 - wanted) * (1 - chance).log()
        miss = 1 - (wanted * chance + (1 - wanted) * (1 - chance))
        return (plain * (miss + 1e-6) ** float(case["hyp_fl_gamma"]) if case["arc"] == "Fdefault" else plain).sum()

    levels = [torch.tensor(case[f"p_{n}"]).double().requires_grad_() for n in range(len(case["strides"]))]
    obj = cls = matches = 0
    for n, raw in enumerate(levels):
        wanted = torch.zeros_like(raw[..., 4])
        for slot, giou, label in zip(case[f"indices_{n}"].tolist(), case[f"giou_{n}"], case[f"tcls_{n}"], strict=True):
            wanted[tuple(slot)] = max(float(giou), 0) if case["giou_flag"] else 1
            cls = cls + bce(raw[tuple(slot)][5:], torch.eye(int(case["nc"]))[label], float(case["hyp_cls_pw"]))
            matches += 1
        obj = obj + bce(raw[..., 4], wanted, float(case["hyp_obj_pw"]))
    obj = obj * float(case["hyp_obj"]) * 6 / (6300 * len(levels[0]))
    cls = cls * float(case["hyp_cls"]) * 3 / (matches * int(case["nc"]))
    return obj.item(), cls.item(), torch.autograd.grad(obj + cls, levels)


@pytest.mark.parametrize("path", golden_cases("yolo_loss"))
def test_golden(path):
    loss, predictions, targets, case = load(path)
    box, obj, cls = (float(case[key].item()) for key in ("lbox", "lobj", "lcls"))
    gradients = [case[f"grad_{level}"].copy() for level in range(len(predictions))]
    if case["n_negative_giou"] or case["arc"] == "Fdefault":  # Mended: a negative target, and the focal term.
        obj, cls, mended = mended_default_terms(case)
        for gradient, new in zip(gradients, mended, strict=True):
            gradient[..., 4:] = new[..., 4:]
    if case["arc"] == "uCE" and not len(targets):  # Mended: normalised as if there were one match.
        cls, gradients = cls * 3 / int(case["nc"]), [gradient * 3 / int(case["nc"]) for gradient in gradients]

    terms = loss(predictions, targets)
    assert [term.item() for term in terms] == pytest.approx([box, obj, cls, box + obj + cls], rel=1e-5)
    for level, (got, found) in enumerate(
        zip(torch.autograd.grad(terms.total, predictions), loss.matches(predictions, targets), strict=True)
    ):
        np.testing.assert_allclose(got, gradients[level], rtol=1e-4, atol=1e-5 * np.abs(gradients[level]).max())
        assert torch.stack(found.slots, 1).tolist() == case[f"indices_{level}"].tolist()


@pytest.mark.parametrize("kind", ["iou", "giou", "diou", "ciou"])
@pytest.mark.parametrize("form", ["xyxy", "xywh"])
def test_golden_overlaps(form, kind):
    case = np.load(GOLDEN / "bbox_iou.npz")
    boxes = [torch.tensor(case[f"{form}_box{n}"], requires_grad=True) for n in (1, 2)]
    values = box_iou(*(corners(box) if form == "xywh" else box for box in boxes), kind)
    np.testing.assert_allclose(values.detach(), case[f"{form}_{kind}"], atol=1e-5)
    for n, gradient in enumerate(torch.autograd.grad(values.sum(), boxes), 1):
        np.testing.assert_allclose(gradient, case[f"{form}_{kind}_grad{n}"], atol=1e-5)

    edges = [torch.tensor(case[f"edge_box{n}"], requires_grad=True) for n in (1, 2)]
    values, sound = box_iou(*edges, kind), np.isfinite(case[f"edge_{kind}"])
    np.testing.assert_allclose(values.detach()[sound], case[f"edge_{kind}"][sound], atol=1e-5)
    assert values.isfinite().all() and all(g.isfinite().all() for g in torch.autograd.grad(values.sum(), edges))


def test_ciou_of_identical_boxes_is_one():
    box = torch.tensor([1.0, 2, 5, 9])
    assert box_iou(box, box, "ciou") == 1


def predictions(seed=0, classes=3, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(2, 2, 3, 4, 5 + classes), (2, 2, 6, 8, 5 + classes)]
    return [(torch.randn(shape, generator=generator) * scale).requires_grad_() for shape in shapes]


def test_centres_on_and_past_the_border_stay_in_the_grid():
    targets = torch.tensor([[0, 0, 1.0, 1.0, 0.5, 0.8], [1, 0, -0.3, -0.4, 0.5, 0.8]])
    found = YoloLoss(ANCHORS, STRIDES, 3, matching="best").matches(predictions(), targets)[0]
    assert torch.stack(found.slots[2:], 1).tolist() == [[2, 3], [0, 0]]
    assert found.boxes[0, :2].tolist() == [1, 1]


@pytest.mark.parametrize("matching", ["all", "best", "darknet"])
def test_every_target_gets_its_best_anchor(matching):
    targets = torch.tensor([[0, 1, 0.5, 0.5, 0.01, 0.02]])
    coarse, fine = YoloLoss(ANCHORS, STRIDES, 3, matching=matching).matches(predictions(), targets)
    assert len(coarse.labels) == 0 and torch.stack(fine.slots, 1).tolist() == [[0, 0, 3, 4]]


def test_darknet_matching_ignores_predictions_that_overlap_a_target():
    levels = [torch.zeros(level.shape, requires_grad=True) for level in predictions()]
    targets = torch.tensor([[0, 1, 1.5 / 4, 0.5, 60 / 128, 80 / 96]])  # exactly anchor 0 in cell (1, 1)
    total = YoloLoss(ANCHORS, STRIDES, 3, matching="darknet", ignore_threshold=0.4)(levels, targets).total
    pull = torch.autograd.grad(total, levels)[0][..., 4]
    assert (pull < 0).nonzero().tolist() == [[0, 0, 1, 1]]
    # Its neighbours above and below overlap by 0.43, and the other anchor of its cell by 0.48.
    assert (pull == 0).nonzero().tolist() == [[0, 0, 0, 1], [0, 0, 2, 1], [0, 1, 1, 1]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_last_match_of_a_shared_slot_wins(device):
    loss, levels, targets, case = load(GOLDEN / "13_duplicates.npz")
    assert case["n_duplicates"] > 0
    assert loss([level.to(device) for level in levels], targets).obj.item() == pytest.approx(
        case["lobj"].item(), rel=1e-5
    )


@pytest.mark.parametrize(("arc", "best"), [("default", 0.9), ("uBCE", 0.9), ("uCE", 0.8 + 0.2 / 4)])
def test_label_smoothing_moves_the_best_score(arc, best):
    loss = YoloLoss(ANCHORS, STRIDES, 3, arc, matching="darknet", label_smoothing=0.2)
    levels, targets = [torch.zeros(level.shape) for level in predictions()], torch.tensor([[0, 1, 0.3, 0.5, 0.5, 0.8]])
    levels[0][0, 0, 1, 1, 6] = math.log(best / (1 - best) * (3 if arc == "uCE" else 1))
    levels[0].requires_grad_()
    (gradient,) = torch.autograd.grad(loss(levels, targets).total, levels[:1])
    assert gradient[0, 0, 1, 1, 6] == pytest.approx(0, abs=1e-5)


fraction = st.floats(0, 1, width=32)
target = st.tuples(st.integers(0, 1), st.integers(0, 2), fraction, fraction, fraction, fraction)


@given(
    st.lists(target, max_size=6),
    st.sampled_from(list(ARCS)),
    st.sampled_from(["all", "best", "darknet"]),
    st.sampled_from(["iou", "giou", "diou", "ciou"]),
    st.sampled_from(["sum", "mean"]),
    st.sampled_from([1.0, 200.0]),
)
def test_terms_are_never_negative_and_gradients_are_finite(targets, arc, matching, box_loss, reduction, scale):
    levels = predictions(scale=scale)
    terms = YoloLoss(ANCHORS, STRIDES, 3, arc, reduction, matching, box_loss=box_loss)(levels, torch.tensor(targets))
    assert all(0 <= term < math.inf for term in terms)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(terms.total, levels))


@pytest.mark.parametrize(
    "row", [[0, 3, 0.5, 0.5, 1e-3, 1e-3], [2, 0, 0.5, 0.5, 0.1, 0.1], [0, 0, math.nan, 0.5, 0.1, 0.1]]
)
def test_a_bad_target_is_refused_even_if_it_matches_nothing(row):
    with pytest.raises(InputError, match="targets: expected an image below 2, a class below 3"):
        YoloLoss(ANCHORS, STRIDES, 3, match_every_target=False)(predictions(), torch.tensor([row]))


def test_anchors_find_the_clusters():
    from boxwright.training.anchors import fit_anchors

    centres = torch.tensor([[10.0, 12], [40, 20], [90, 120]])
    sizes = centres.repeat(100, 1) * (1 + 0.03 * torch.randn(300, 2, generator=torch.Generator().manual_seed(0)))
    anchors, quality = fit_anchors(sizes, 3)
    assert shape_iou(anchors, centres).diagonal().min() > 0.98 and 0.93 < quality < 1
    assert fit_anchors(centres[:1], 9)[1] == 1
