import numpy as np
import pytest

from optlab.data import images, known
from optlab.errors import InputError

PIXELS = np.random.default_rng(0).integers(256, size=(50, 3, 6, 8), dtype=np.uint8)
LABELS = np.arange(50) // 25


def arrays(part):
    return part.images.array[part.rows], part.labels.array[part.rows]


def test_digits_are_scikit_learns():
    expected = pytest.importorskip("sklearn.datasets").load_digits()
    found = images.load("digits")
    assert sorted([*found.train.rows, *found.val.rows]) == list(range(1797))
    for part in (found.train, found.val):
        pixels, labels = arrays(part)
        np.testing.assert_array_equal(pixels[:, 0], expected.images[part.rows])
        np.testing.assert_array_equal(labels, expected.target[part.rows])


def test_fashion_mnist_has_its_published_split(monkeypatch):
    def no_download(self, path):
        pytest.skip("Fashion-MNIST is not on this machine")

    monkeypatch.setattr(known.Published, "_download", no_download)
    found = images.load("Fashion_MNIST")
    assert found.shape == (1, 28, 28)
    assert np.bincount(arrays(found.train)[1]).tolist() == [6000] * 10
    assert np.bincount(arrays(found.val)[1]).tolist() == [1000] * 10
    assert [found.mean[0] / 255, found.std[0] / 255] == pytest.approx([0.2860, 0.3530], abs=1e-4)


@pytest.mark.parametrize(
    "content",
    [
        {"images": PIXELS, "labels": LABELS, "names": np.array([{}])},
        {"X": PIXELS.transpose(0, 2, 3, 1), "y": LABELS[:, None]},
        {"images": PIXELS.astype(np.float64), "labels": LABELS.astype(np.float32)},
    ],
)
def test_layouts_give_the_same_images(tmp_path, monkeypatch, content):
    monkeypatch.setattr(images, "_BLOCK_VALUES", 1000)
    np.savez(tmp_path / "a.npz", **content)
    found = images.load(str(tmp_path / "a.npz"))
    train = PIXELS[found.train.rows]
    np.testing.assert_array_equal(arrays(found.train)[0], train)
    assert found.mean == pytest.approx(train.mean((0, 2, 3)))
    assert found.std == pytest.approx(train.std((0, 2, 3)))
    assert len(found.val.rows) == 10
    assert set(arrays(found.val)[1]) == {0, 1}, "a file sorted by class validates on every class"


def test_a_files_own_split_or_val_data_is_used(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        file["train/images"], file["train/labels"] = PIXELS[:40], LABELS[:40]
        file["x_test"], file["y_test"] = PIXELS[40:], LABELS[40:]
    np.savez(tmp_path / "b.npz", x=PIXELS[:3], y=[0, 1, 4])
    found = images.load(str(tmp_path / "a.h5"))
    np.testing.assert_array_equal(arrays(found.train)[0], PIXELS[:40])
    np.testing.assert_array_equal(arrays(found.val)[0], PIXELS[40:])
    found = images.load(str(tmp_path / "a.h5"), str(tmp_path / "b.npz"))
    assert (len(found.train.rows), arrays(found.val)[1].tolist(), found.classes) == (
        40,
        [0, 1, 4],
        5,
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"pictures": PIXELS}, "needs arrays named 'images' and 'labels'"),
        ({"x": PIXELS, "y": LABELS[:-1]}, "The 50 images need one class number each"),
        ({"x": PIXELS, "y": LABELS.astype(str)}, "need one class number each"),
        ({"x": PIXELS, "y": LABELS - 1}, "label 0 is -1"),
        ({"x": PIXELS, "y": LABELS / 2}, r"label 25 is 0\.5"),
        ({"x": PIXELS, "y": LABELS * 0}, "every image has the same label"),
        ({"x": PIXELS[:0], "y": LABELS[:0]}, "is empty"),
        ({"x": LABELS, "y": LABELS}, r"of shape \(50,\)"),
        ({"x": np.where(LABELS, np.nan, 0)[:, None], "y": LABELS}, "image 25 holds NaN"),
        ({"x": np.array([{}]), "y": LABELS}, "is not a readable"),
        ({"x": PIXELS, "y": LABELS, "x_val": PIXELS[:, 0], "y_val": LABELS}, "validation images"),
    ],
)
def test_bad_images_are_refused_while_the_suite_loads(locate, tmp_path, content, message):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(InputError, match=rf"a\.npz: .*{message}"):
        locate("mlp", data="a.npz")
