"""OpenCV 4's DNN module, run in an environment of its own.

For each frame number on standard input, it detects and prints the number of boxes.
"""

import sys

import cv2
import numpy as np

cfg, weights, frames_path, height, width, threads = sys.argv[1:]
cv2.setNumThreads(int(threads))
frames, model = np.load(frames_path), cv2.dnn.DetectionModel(cv2.dnn.readNetFromDarknet(cfg, weights))
model.setInputParams(1 / 255, (int(width), int(height)))
for line in sys.stdin:
    print(len(model.detect(frames[int(line)], 0.25, 0.45)[0]), flush=True)
