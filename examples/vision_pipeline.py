"""A camera process queues batches of frames, and none is dropped. Each is mirrored and packed for a mobile runtime."""

import multiprocessing

import numpy as np

import tensorhold as th

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
MIRRORED = np.s_[:, :, ::-1]
BATCHES = 5


def frames(number: int) -> np.ndarray:
    return np.random.default_rng(number).integers(0, 256, (4, 224, 224, 3), np.uint8)


def camera(store: th.Store) -> None:
    for number in range(BATCHES):
        # Frames need not wait for the disk, and unclaimed ones go by themselves.
        store.put(f"frames/{number}", frames(number), layout="NHWC", persist=False, ttl=60)


def main() -> None:
    with th.embedded() as store:
        producer = multiprocessing.Process(target=camera, args=(store,))
        producer.start()
        for number in range(BATCHES):
            batch = store.wait(f"frames/{number}", timeout=60)
            packed = batch.reorder("NC4HW4", index=MIRRORED, dtype="float32", scale=1 / 255, mean=MEAN, std=STD)
            store.delete(batch.name)
            pixels = packed.view()  # [N][C/4][H][W][4], as a mobile runtime wants it
            expected = (frames(number)[MIRRORED] / 255 - MEAN) / STD
            np.testing.assert_allclose(pixels[:, 0, :, :, :3], expected, atol=1e-6)
            print(f"batch {number}: {pixels.shape}, channel means {packed.mean(axis='NHW').round(3)}")
        producer.join()


if __name__ == "__main__":
    main()
