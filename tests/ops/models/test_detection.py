import numpy as np
import pytest

import brograph as bg


def greedy(boxes, scores, overlap, threshold=-np.inf, most=None):
    def area(box):
        return np.prod(np.maximum(box[2:] - box[:2], 0))

    def overlaps(a, b):
        shared = area(np.concatenate([np.maximum(a, b)[:2], np.minimum(a, b)[2:]]))
        return shared > overlap * (area(a) + area(b) - shared)

    kept = []
    for index in np.argsort(-scores, kind="stable"):
        if scores[index] > threshold and not any(overlaps(boxes[index], boxes[each]) for each in kept):
            kept.append(index)
    return kept[:most]


def drawn(*shape):
    """Whole numbers, so that there are ties and empty boxes, and nothing rounds."""
    random = np.random.default_rng(shape)
    low = random.integers(0, 8, (shape[-1], 2))
    boxes = np.concatenate([low, low + random.integers(0, 6, low.shape)], 1)
    return boxes.astype(np.float32), random.integers(0, 9, shape).astype(np.float32)


def test_nms_keeps_what_a_greedy_search_does():
    program = bg.compile(lambda b, s: bg.nms(b, s, 0.25), bg.Spec(("n", 4), "float32"), bg.Spec(("n",), "float32"))
    for count in (0, 1, 50):
        boxes, scores = drawn(count)
        assert bg.nms(boxes, scores, 0.25).tolist() == program(boxes, scores).tolist() == greedy(boxes, scores, 0.25)


def test_each_row_of_scores_has_its_own_boxes():
    boxes, scores = drawn(3, 30)
    scores[1] = 0
    scores[2, 4] = np.nan
    expected = [30 * row + each for row in range(3) for each in greedy(boxes, scores[row], 0.5, 2, 7)]
    for nms in (bg.nms, bg.jit(bg.nms)):
        assert nms(boxes, scores, 0.5, score_threshold=2.0, max_boxes=7).tolist() == expected


@pytest.mark.parametrize(
    ("boxes", "scores", "most", "message"),
    [((5, 3), (5,), 1, r"\(..., N, 4\)"), ((5, 4), (4,), 1, "boxes"), ((5, 4), (5,), 1.5, "max_boxes")],
)
def test_nms_refuses(boxes, scores, most, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bg.nms(bg.zeros(boxes), bg.zeros(scores), 0.5, max_boxes=most)
