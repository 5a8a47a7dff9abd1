"""A small CNN on scikit-learn's 1,797 handwritten digits (E. Alpaydin and C. Kaynak, UCI)."""

from timetrial.workloads import task

DEFINITION = task.Definition(
    metric=task.Metric("accuracy", higher_is_better=True),
    loss="cross_entropy",
    target=0.98,
    budget_sec=60,
    eval_every_steps=20,
    step_hint=300,
    batch_size=64,
)


def data(data_dir):
    from sklearn import datasets, model_selection

    pixels, labels = datasets.load_digits(return_X_y=True)
    images = pixels.reshape(-1, 1, 8, 8) / 16
    x, x_held, y, y_held = model_selection.train_test_split(images, labels, random_state=0)
    train, held = task.Arrays(inputs=x, targets=y), task.Arrays(inputs=x_held, targets=y_held)
    return {"train": train, "validation": held}


def pytorch_model(width=16):
    from torch import nn

    layers = []
    for before, after, stride in ((1, width, 1), (width, 2 * width, 2)):
        layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * width, 10))


def jax_model(width=16):
    from flax import linen as nn

    class Cnn(nn.Module):
        @nn.compact
        def __call__(self, images, train):
            x = images.transpose(0, 2, 3, 1)
            for features, stride in ((width, 1), (2 * width, 2)):
                x = nn.Conv(features, (3, 3), stride, padding=1)(x)
                x = nn.relu(nn.BatchNorm(not train, momentum=0.9)(x))
            return nn.Dense(10)(nn.Dropout(0.2, deterministic=not train)(x.reshape(len(x), -1)))

    return Cnn()
