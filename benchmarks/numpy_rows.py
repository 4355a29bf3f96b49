"""Functions as people write them for numpy or numba, each with what makes its arguments."""

import numpy as np
from numba import prange

CASES = {}
rng = np.random.default_rng(0)
F32 = np.float32


def values(*shape, dtype=np.float64):
    return rng.random(shape).astype(dtype)


def centred(*shape, dtype=np.float64):
    return ((rng.random(shape) - 0.5) / shape[0] ** 0.5).astype(dtype)


def dominant(n):
    half = values(n, n)
    return half + half.T + 2 * n * np.eye(n)


def row(make):
    def add(function):
        CASES[function.__name__] = function, make
        return function

    return add


def laplacian(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


@row(lambda: (values(500, 500), values(500, 500), 0.2, 40))
def wave(now, before, courant, steps):
    for _ in range(steps):
        before[1:-1, 1:-1] = 2 * now[1:-1, 1:-1] - before[1:-1, 1:-1] + courant * laplacian(now)
        now, before = before, now
    return now


@row(lambda: (values(384, 384, dtype=F32), values(384, 384, dtype=F32) / 4, 30))
def reaction(U, V, steps):
    u, v = U[1:-1, 1:-1], V[1:-1, 1:-1]
    for _ in range(steps):
        made = u * v * v
        du = 0.16 * laplacian(U) - made + 0.035 * (1 - u)
        dv = 0.08 * laplacian(V) + made - 0.095 * v
        u += du
        v += dv


@row(lambda: (values(1080, 1920, dtype=F32),))
def edges(image):
    across = image[:, 2:] - image[:, :-2]
    down = image[2:] - image[:-2]
    gx = across[:-2] + 2 * across[1:-1] + across[2:]
    gy = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    return np.sqrt(gx**2 + gy**2)


@row(lambda: (rng.integers(0, 2, (600, 600), np.uint8), 20))
def life(board, generations):
    for _ in range(generations):
        columns = board[:-2] + board[1:-1] + board[2:]
        count = columns[:, :-2] + columns[:, 1:-1] + columns[:, 2:]
        board[1:-1, 1:-1] = (count == 3) | ((count == 4) & (board[1:-1, 1:-1] == 1))


@row(lambda: (values(400_001), values(400_001), 20))
def red_black(u, f, sweeps):
    for _ in range(sweeps):
        u[1:-1:2] = 0.5 * (u[:-2:2] + u[2::2] - f[1:-1:2])
        u[2:-1:2] = 0.5 * (u[1:-2:2] + u[3::2] - f[2:-1:2])


@row(lambda: (dominant(500),))
def eliminate(A):
    for k in range(len(A) - 1):
        A[k + 1 :, k] /= A[k, k]
        A[k + 1 :, k + 1 :] -= np.outer(A[k + 1 :, k], A[k, k + 1 :])


@row(lambda: (values(400, 300),))
def reflect(R):
    for k in range(R.shape[1]):
        v = R[k:, k].copy()
        v[0] += np.sqrt(v @ v)
        v /= np.sqrt(v @ v)
        R[k:, k:] -= 2 * np.outer(v, v @ R[k:, k:])


@row(lambda: (dominant(400), values(400, 200)))
def solve_upper(U, B):
    X = np.empty_like(B)
    for i in range(len(U) - 1, -1, -1):
        X[i] = (B[i] - U[i, i + 1 :] @ X[i + 1 :]) / U[i, i]
    return X


@row(lambda: (values(300, 2000), 3 + values(300, 2000), values(300, 2000), values(300, 2000)))
def tridiagonal(below, middle, above, right):
    for i in range(1, len(middle)):
        factor = below[i] / middle[i - 1]
        middle[i] -= factor * above[i - 1]
        right[i] -= factor * right[i - 1]
    right[-1] /= middle[-1]
    for i in range(len(middle) - 2, -1, -1):
        right[i] = (right[i] - above[i] * right[i + 1]) / middle[i]


@row(lambda: (dominant(1000), values(1000), 12))
def conjugate_gradients(A, b, steps):
    x, r, p = np.zeros_like(b), b.copy(), b.copy()
    size = r @ r
    for _ in range(steps):
        q = A @ p
        step = size / (p @ q)
        x += step * p
        r -= step * q
        last, size = size, r @ r
        p = r + size / last * p
    return x


@row(lambda: (values(20_000, 100),))
def standardise(x):
    middle = x - x.mean(axis=0)
    return middle / np.sqrt((middle**2).mean(axis=0))


@row(lambda: (values(4000, 300), values(4000)))
def weighted_covariance(x, weights):
    middle = weights @ x / weights.sum()
    scaled = (x - middle) * np.sqrt(weights)[:, None]
    return scaled.T @ scaled / weights.sum()


@row(lambda: (values(20_000, 16), values(32, 16)))
def nearest(points, centres):
    distances = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2)
    return distances.argmin(axis=1)


@row(lambda: (values(2_000_000), 50))
def moving_mean(x, width):
    total = np.cumsum(x)
    return (total[width:] - total[:-width]) / width


@row(lambda: (values(700) * 3 - 1.5, values(700) * 6))
def great_circles(latitude, longitude):
    rise, turn = latitude[:, None] - latitude, longitude[:, None] - longitude
    width = np.outer(np.cos(latitude), np.cos(latitude))
    return 12742 * np.arcsin(np.sqrt(np.sin(rise / 2) ** 2 + width * np.sin(turn / 2) ** 2))


@row(lambda: (rng.standard_normal(1_000_000), 2.0))
def trimmed_mean(x, limit):
    kept = x[np.abs(x - x.mean()) < limit * x.std()]
    return kept.mean(), kept.size


@row(lambda: (1 + values(300, 300) / 9, np.zeros((300, 301)), np.zeros((301, 300)), 0.01, 40))
def shallow_water(h, u, v, dt, steps):
    for _ in range(steps):
        u[:, 1:-1] -= 9.81 * dt * (h[:, 1:] - h[:, :-1])
        v[1:-1] -= 9.81 * dt * (h[1:] - h[:-1])
        h -= dt * (u[:, 1:] - u[:, :-1] + v[1:] - v[:-1])


@row(lambda: (values(200_000) - 0.5, 0.2, 30))
def burgers(u, dt, steps):
    for _ in range(steps):
        left, right = np.roll(u, 1), np.roll(u, -1)
        u = u - dt * u * np.where(u > 0, u - left, right - u) + 0.1 * (left - 2 * u + right)
    return u


def dense(x, weights, bias):
    return np.tanh(x @ weights + bias)


@row(lambda: (*(centred(*x, dtype=F32) for x in [(256, 784), (784, 256), (256,), (256, 10)]),))
def classify(x, first, bias, second):
    return (dense(x, first, bias) @ second).argmax(axis=1)


@row(lambda: (*(values(*x, dtype=F32) for x in [(2048, 768), (768,), (768,)]),))
def layer_norm(x, gain, shift):
    middle = x - x.mean(axis=-1, keepdims=True)
    return middle / np.sqrt(middle.var(axis=-1, keepdims=True) + 1e-5) * gain + shift


@row(lambda: (*(values(8, 256, 64, dtype=F32) for _ in range(3)),))
def attend(q, k, v):
    scores = q @ k.transpose(0, 2, 1) / 8
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ v


@row(lambda: (values(20_000, 60) - 0.5, values(20_000).round(), 0.5, 15))
def logistic(x, labels, rate, steps):
    w = np.zeros(x.shape[1])
    for _ in range(steps):
        error = 1 / (1 + np.exp(-(x @ w))) - labels
        w -= rate * (error @ x) / len(x)
    return w


@row(lambda: (values(700, 3), values(700)))
def gravity(places, masses):
    gaps = places[None, :, :] - places[:, None, :]
    pull = masses * ((gaps**2).sum(axis=2) + 0.01) ** -1.5
    return (gaps * pull[:, :, None]).sum(axis=1)


@row(lambda: (*(values(1500) * 20 for _ in range(3)),))
def lennard_jones(x, y, z):
    energy = np.zeros(len(x))
    for i in prange(len(x)):
        square = (x - x[i]) ** 2 + (y - y[i]) ** 2 + (z - z[i]) ** 2 + 0.5
        sixth = 1 / square**3
        energy[i] = np.sum(4 * sixth * (sixth - 1))
    return energy
