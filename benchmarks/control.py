"""Control with hard limits: a quadrotor beside Fatrop and IPOPT, and a linear plant beside OSQP.

Each controller flies its own closed loop, and a step's time is all that lies between the measured
state and the input: the new data, the shifted plan, the solve, and reading its first input.
"""

import argparse
import time

import numpy as np
import scipy.sparse as sparse
import torch

from torch_mlu_cross import factor

HORIZON, STEPS = 20, 60


def closed_loop(controller, plant):
    """Each step's milliseconds and input."""
    state, milliseconds, inputs = plant.start, [], []
    for step in range(STEPS):
        target = plant.target(step)
        started = time.perf_counter()
        inputs.append(controller(state, target))
        milliseconds.append(1e3 * (time.perf_counter() - started))
        state = np.array(plant.advance(np, state, inputs[-1]))
    return milliseconds, inputs


class Quadrotor:
    """Follows a climbing circle. A state is position, Euler angles, velocity and body rate."""

    dt, gravity, inertia = 0.05, 9.81, (0.01, 0.012, 0.02)
    start, rest = np.r_[1.5, np.zeros(11)], np.r_[gravity, 0, 0, 0]
    state_weights, input_weights = np.repeat([20, 1, 1, 0.1], 3), np.r_[0.1, 20, 20, 20]
    lower, upper = np.r_[6, [-0.05] * 3], np.r_[12, [0.05] * 3]

    def advance(self, library, x, u):
        sin, cos, inertia = library.sin, library.cos, self.inertia
        roll, pitch, yaw, rate = x[3], x[4], x[5], (x[9], x[10], x[11])
        turn = sin(roll) * rate[1] + cos(roll) * rate[2]
        forward, sideways = cos(roll) * sin(pitch), sin(roll)
        slopes = [
            *(x[6], x[7], x[8]),
            rate[0] + turn * sin(pitch) / cos(pitch),
            cos(roll) * rate[1] - sin(roll) * rate[2],
            turn / cos(pitch),
            u[0] * (forward * cos(yaw) + sideways * sin(yaw)),
            u[0] * (forward * sin(yaw) - sideways * cos(yaw)),
            u[0] * cos(roll) * cos(pitch) - self.gravity,
        ]
        for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
            slopes.append((u[1 + i] + (inertia[j] - inertia[k]) * rate[j] * rate[k]) / inertia[i])
        return [x[k] + self.dt * slope for k, slope in enumerate(slopes)]

    def dynamics(self, *variables):
        return factor.dynamics(lambda x, u: torch.stack(self.advance(torch, x, u)), *variables)

    def target(self, step, horizon=HORIZON):
        t, target = self.dt * (step + np.arange(horizon + 1)), np.zeros((horizon + 1, 12))
        target[:, :3] = np.c_[2 * np.cos(t), 2 * np.sin(t), 0.3 * t]
        target[:, 6:9] = np.c_[-2 * np.sin(t), 2 * np.cos(t), np.full(len(t), 0.3)]
        return target


class Puck:
    """A mass in the plane, whose bounded force chases a point that goes round faster than it can."""

    dt = 0.1
    A = np.kron([[1, dt], [0, 1]], np.eye(2))
    B = np.kron([[dt**2 / 2], [dt]], np.eye(2))
    start, rest = np.r_[3.0, -2, 0, 0], np.zeros(2)
    state_weights, input_weights = np.r_[10.0, 10, 1, 1], np.r_[0.1, 0.1]
    lower, upper = -np.ones(2), np.ones(2)

    def advance(self, library, x, u):
        return self.A @ x + self.B @ u

    def dynamics(self, *variables):
        return factor.linear_dynamics(*variables, self.A, self.B)

    def target(self, step, horizon=HORIZON):
        t = self.dt * (step + np.arange(horizon + 1))
        return 1.2 * np.c_[np.cos(t), np.sin(t), -np.sin(t), np.cos(t)]


def graph_of(plant, horizon):
    graph = factor.Graph()
    x = graph.add_vectors(np.tile(plant.start, (horizon + 1, 1)))
    u = graph.add_vectors(np.tile(plant.rest, (horizon, 1)))
    now = graph.constrain(factor.prior(x[0], plant.start))
    graph.constrain(plant.dynamics(x[:-1], u, x[1:]))
    graph.constrain(u, lower=plant.lower, upper=plant.upper)
    weights, target = np.diag(plant.state_weights), plant.target(0, horizon)
    tracking = graph.add(factor.quadratic_cost(x, weights, target))
    graph.add(factor.quadratic_cost(u, np.diag(plant.input_weights), plant.rest))
    return graph, x, u, now, tracking


def ours(plant, shifts=True):
    graph, x, u, now, tracking = graph_of(plant, HORIZON)
    plan = graph.optimize()

    def controller(state, target):
        nonlocal plan
        now.update(value=state)
        tracking.update(value=target)
        if shifts:
            plan = plan.replace(x[:-1], plan[x[1:]]).replace(u[:-1], plan[u[1:]])
        plan = graph.optimize(plan)
        assert plan.converged, plan.message
        return plan[u[0]].numpy()

    return controller


def casadi(plant, solver, **options):
    """Each stage's state and input lie together, with its constraints, as Fatrop needs them."""
    import casadi

    n, m = len(plant.start), len(plant.rest)
    z = casadi.SX.sym("z", HORIZON * (n + m) + n)
    given = casadi.SX.sym("given", n, HORIZON + 2)
    cost, gaps = 0, []
    for k in range(HORIZON + 1):
        x = z[k * (n + m) :][:n]
        cost += casadi.dot(plant.state_weights, (x - given[:, k + 1]) ** 2) / 2
        if k < HORIZON:
            u, after = z[k * (n + m) + n :][:m], z[(k + 1) * (n + m) :][:n]
            cost += casadi.dot(plant.input_weights, (u - plant.rest) ** 2) / 2
            gaps.append(after - casadi.vertcat(*plant.advance(casadi, x, u)))
        gaps += [x - given[:, 0]] * (k == 0)
    problem = {"x": z, "p": casadi.vec(given), "f": cost, "g": casadi.vertcat(*gaps)}
    solve = casadi.nlpsol("control", solver, problem, {"print_time": False, **options})

    def staged(state, control):
        return np.resize(np.r_[np.broadcast_to(state, n), control], z.numel())

    lower, upper = staged(-np.inf, plant.lower), staged(np.inf, plant.upper)
    guess = staged(plant.start, plant.rest)

    def controller(state, target):
        given = np.r_[state, target.ravel()]
        plan = solve(x0=guess, p=given, lbx=lower, ubx=upper, lbg=0, ubg=0)["x"].full().ravel()
        guess[: -n - m] = plan[n + m :]
        return plan[n : n + m]

    return controller


def fatrop(plant):
    settings = {"print_level": 0, "tol": 1e-6, "mu_init": 1e-2}
    equality = [True] * len(plant.start) * (HORIZON + 1)
    return casadi(plant, "fatrop", structure_detection="auto", equality=equality, fatrop=settings)


def ipopt(plant):
    return casadi(plant, "ipopt", ipopt={"print_level": 0, "sb": "yes", "tol": 1e-10})


def osqp(plant, **settings):
    """The sparse form, with all states and then all inputs. It starts warm from its last answer."""
    import osqp

    n, m = plant.B.shape
    states, inputs = n * (HORIZON + 1), m * HORIZON
    weights = np.tile(plant.state_weights, HORIZON + 1)
    P = sparse.diags(np.r_[weights, np.tile(plant.input_weights, HORIZON)], format="csc")
    by_state = sparse.eye(states) - sparse.kron(sparse.eye(HORIZON + 1, k=-1), plant.A)
    by_input = -sparse.kron(sparse.eye(HORIZON + 1, HORIZON, k=-1), plant.B)
    A = sparse.bmat([[by_state, by_input], [None, sparse.eye(inputs)]], "csc")
    A.eliminate_zeros()
    lower, upper = (np.r_[[0] * states, np.tile(x, HORIZON)] for x in (plant.lower, plant.upper))
    slope, solver = np.zeros(states + inputs), osqp.OSQP()
    solver.setup(P, slope, A, lower, upper, verbose=False, max_iter=100_000, **settings)

    def controller(state, target):
        lower[:n] = upper[:n] = state
        slope[:states] = -weights * target.ravel()
        solver.update(q=slope, l=lower, u=upper)
        return solver.solve(raise_error=True).x[states : states + m].copy()

    controller(plant.start, plant.target(0))
    return controller


def compare(plant, makers, rounds):
    """They take turns. The last is the reference for the inputs."""
    runs = {name: [] for name in makers}
    for _ in range(rounds):
        for name, make in makers.items():
            runs[name].append(closed_loop(make(plant), plant))
    reference = np.array([*runs.values()][-1][0][1])
    at_bounds = np.minimum(reference - plant.lower, plant.upper - reference) < 1e-6
    print(f"\n{type(plant).__name__}: {at_bounds.any(1).sum()} of {STEPS} inputs are at a bound\n")
    print(
        "| solver | median step, ms | worst step, ms | inputs off by |\n| --- | --- | --- | --- |"
    )
    for name, own in runs.items():
        times, error = np.array([x[0] for x in own]), np.abs(own[0][1] - reference).max()
        print(f"| {name} | {np.median(times):.3f} | {np.median(times.max(1)):.2f} | {error:.0e} |")


def growth(rounds):
    """A solve from the guess, of a graph that has been solved before."""
    print("\n| plant | horizon | iterations | inputs at a bound | ms | µs an iteration and stage |")
    print("| --- " * 6 + "|")
    for plant in (Puck(), Quadrotor()):
        for horizon in (100, 1000, 10_000):
            graph, seconds = graph_of(plant, horizon)[0], []
            for _ in range(1 + rounds):
                started = time.perf_counter()
                result = graph.optimize()
                seconds.append(time.perf_counter() - started)
            assert result.converged, result.message
            taken, active = np.median(seconds[1:]), result.active(graph.factors[2]).sum()
            print(
                f"| {type(plant).__name__} | {horizon} | {result.iterations} | {active} | "
                f"{1e3 * taken:.1f} | {1e6 * taken / result.iterations / horizon:.1f} |"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["quadrotor", "linear", "horizon"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.work == "quadrotor":
        compare(Quadrotor(), {"ours": ours, "Fatrop": fatrop, "IPOPT": ipopt}, arguments.rounds)
    elif arguments.work == "linear":
        makers = {"ours": lambda plant: ours(plant, shifts=False), "ours, shifted": ours}
        for name, settings in {
            "OSQP at 1e-3, its default": {},
            "OSQP at 1e-6": {"eps_abs": 1e-6, "eps_rel": 1e-6},
            "OSQP at 1e-6, polished": {"eps_abs": 1e-6, "eps_rel": 1e-6, "polishing": True},
            "OSQP at 1e-8": {"eps_abs": 1e-8, "eps_rel": 1e-8},
            "OSQP at 1e-11": {"eps_abs": 1e-11, "eps_rel": 1e-11},
        }.items():
            makers[name] = lambda plant, settings=settings: osqp(plant, **settings)
        compare(Puck(), makers, arguments.rounds)
    else:
        growth(arguments.rounds)


if __name__ == "__main__":
    main()
