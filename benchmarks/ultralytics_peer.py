"""The `ultralytics` package, which is AGPL, run offline in an environment of its own.

`train FOLDER` trains YOLO11n briefly on FOLDER/data.yaml, and exports it to FOLDER/theirs.onnx. `nms FOLDER` saves
its validation-style boxes for FOLDER/raw.npy, and then times that post-processing: see `timing.outside_peer`.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch

job, folder = sys.argv[1], Path(sys.argv[2])
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=str(folder))
with contextlib.redirect_stdout(sys.stderr):
    from ultralytics import YOLO
    from ultralytics.utils import USER_CONFIG_DIR
    from ultralytics.utils.nms import non_max_suppression

if job == "train":
    (USER_CONFIG_DIR / "Arial.ttf").touch()  # It would try to download this, although it draws nothing.
    model = YOLO("yolo11n.yaml")
    quiet = {"plots": False, "val": False, "amp": False, "pretrained": False, "workers": 0, "device": "cpu"}
    model.train(data=folder / "data.yaml", epochs=4, imgsz=160, batch=8, nbs=8, project=folder, **quiet)
    Path(model.export(format="onnx", imgsz=640)).rename(folder / "theirs.onnx")
else:
    torch.set_num_threads(1)
    raw = torch.from_numpy(np.load(folder / "raw.npy"))

    def boxes(image: torch.Tensor, score: float) -> torch.Tensor:
        return non_max_suppression(image, score, 0.7, multi_label=True, max_time_img=60)[0]

    score = float(sys.argv[3])
    np.savez(folder / "theirs.npz", *(boxes(image.clone(), score) for image in raw))
    for line in sys.stdin:
        image = raw[int(line) % len(raw)].clone()  # It writes to its input.
        start = time.perf_counter()
        boxes(image, score)
        print(time.perf_counter() - start, flush=True)
