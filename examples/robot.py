"""Run a robot: a smoother localises it, a plan avoids obstacles, and a bounded controller follows it.

All three run in one loop, ten times a simulated second. On the way a door closes, and the plan has to
find the other one. It saves an animation, and prints each part's latency.
"""

import contextlib
import time
from collections import defaultdict

import pictures
import torch
from matplotlib.animation import FuncAnimation, PillowWriter
from matplotlib.patches import Circle

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
arguments = pictures.parse(__doc__, "robot", 70, "frames of the animation", suffix=".gif")

DT, TICKS, DOOR_CLOSES, HORIZON, STATES = 0.1, 190, 25, 15, 30
RADIUS, TOP_SPEED, TOP_TURN, SIGHT = 0.2, 0.8, 0.5, 3.0
ODOMETRY_SIGMAS, SIGHTING_SIGMAS = torch.tensor([0.01, 0.005, 0.01]), torch.tensor([0.02, 0.05])
START, GOAL = Pose([0.9], [0.8, 1.0]), torch.tensor([7.2, 1.2])
BEACONS = torch.tensor([[0.3, 2.5], [2, 0.3], [2, 4.7], [3.7, 2.6], [5.5, 4.7], [6, 0.3], [7.7, 3]])


def floor_plan(door_is_open: bool) -> factor.DistanceGrid:
    """Two rooms, in cells of 5 cm, with two doors between them and a table in each."""
    occupied = torch.ones(161, 101, dtype=torch.bool)
    occupied[2:78, 2:-2] = occupied[84:-2, 2:-2] = occupied[78:84, 62:88] = False
    occupied[78:84, 12:38] = not door_is_open
    occupied[36:50, 14:30] = occupied[112:128, 40:60] = True
    return factor.DistanceGrid.from_occupancy(occupied, origin=[0, 0], cell=0.05)


def drive(pose: Pose, command: torch.Tensor) -> Pose:
    """The command is a forward speed and a rate of turn."""
    speed, turn = DT * command
    return pose + Pose(turn[None], speed * torch.stack([(turn / 2).cos(), (turn / 2).sin()]))


class Localiser:
    """A window of 20 poses, from odometry and from beacons that it maps as it goes."""

    def __init__(self) -> None:
        self.graph, self.beacons = factor.Graph(), {}
        self.smoother = factor.Smoother(self.graph, lag=20)
        self.pose = self.graph.add_poses(START)
        self.graph.add(factor.prior(self.pose, START), sigmas=0.01)

    def update(self, odometry: Pose, sightings: dict[int, list[float]]) -> Pose:
        graph, last = self.graph, self.pose
        self.pose = graph.add_poses(1, dim=2)[0]
        graph.add(factor.between(last, self.pose, odometry), sigmas=ODOMETRY_SIGMAS)
        for number, (bearing, distance) in sightings.items():
            if number not in self.beacons:
                self.beacons[number] = graph.add_vectors(1, dim=2, name="landmark")[0]
                self.smoother.keep(self.beacons[number])
            seen = factor.bearing_range(self.pose, self.beacons[number], bearing, distance)
            graph.add(seen, sigmas=SIGHTING_SIGMAS)
        return self.smoother.update()[self.pose]


class Planner:
    """The smoothest clear way from where the robot is to the goal, in the time that is left."""

    def __init__(self) -> None:
        line = START.t.lerp(GOAL, torch.linspace(0, 1, STATES)[:, None])
        self.graph = graph = factor.Graph()
        self.x = x = graph.add_vectors(torch.cat([line, 0 * line], 1), name="state")
        graph.fix(x[[0, -1]])
        self.smoothness = graph.add(factor.smoothness(x[:-1], x[1:], dt=1.0))
        self.obstacles, self.plan, self.times = None, graph.guess(), torch.linspace(0, 1, STATES)

    def set_map(self, grid: factor.DistanceGrid) -> None:
        if self.obstacles:
            self.graph.remove(self.obstacles)
        clear = factor.collision(self.x[:-1], self.x[1:], grid, RADIUS, margin=0.2)
        self.obstacles = self.graph.add(clear, sigmas=0.05)

    def update(self, now: float, position: torch.Tensor) -> None:
        times = torch.linspace(now, (TICKS - HORIZON) * DT, STATES)
        guess = self.plan.replace(self.x, self.at(times) if now else self.plan[self.x])
        self.graph.fix(self.x[0], torch.cat([position, guess[self.x[0]][2:]]))
        self.smoothness.update(dt=times[1] - times[0])
        # With `initialize`, a plan that has become stuck is tried from other starts.
        self.plan, self.times = self.graph.optimize(guess, initialize=True, retries=32), times
        assert self.plan.feasible, self.plan.notes

    def at(self, times: torch.Tensor) -> torch.Tensor:
        """The planned states, which stay at the goal in the end."""
        places = ((times - self.times[0]) / (self.times[1] - self.times[0])).clamp(0, STATES - 1)
        before, states = places.long().clamp(max=STATES - 2), self.plan[self.x]
        return states[before].lerp(states[before + 1], (places - before)[:, None])


class Controller:
    """Model-predictive control with commands that change gently, within the motors' limits."""

    def __init__(self) -> None:
        self.graph = graph = factor.Graph()
        self.x = x = graph.add_poses(Pose.stack([START] * (HORIZON + 1)))
        self.u = u = graph.add_vectors(HORIZON, dim=2, name="command")
        self.now = graph.constrain(factor.prior(x[0], START))
        graph.constrain(factor.dynamics(drive, x[:-1], u, x[1:]))
        graph.constrain(u, lower=[0, -TOP_TURN], upper=[TOP_SPEED, TOP_TURN])
        self.way = graph.add(factor.gps(x[1:], START.t), sigmas=0.1)
        self.applied = graph.add(factor.prior(u[0], [0, 0]), sigmas=0.1)
        graph.add(factor.between(u[:-1], u[1:], [0, 0]), sigmas=0.1)
        graph.add(factor.prior(u, [0, 0]), sigmas=3.0)
        self.last = None

    def update(self, pose: Pose, way: torch.Tensor) -> torch.Tensor:
        self.now.update(value=pose)
        self.way.update(position=way)
        self.last = self.graph.optimize(self.last, tolerance=1e-4, constraint_tolerance=1e-6)
        command = self.last[self.u[0]]
        self.applied.update(value=command)
        return command


def sense(truth: Pose) -> dict[int, list[float]]:
    ahead, left = truth.inverse().transform(BEACONS).T
    exact = torch.stack([left.atan2(ahead), left.hypot(ahead)], 1)
    noisy = exact + SIGHTING_SIGMAS * torch.randn_like(exact)
    return {k: noisy[k].tolist() for k in range(len(BEACONS)) if exact[k, 1] < SIGHT}


latencies = defaultdict(list)


@contextlib.contextmanager
def timed(part: str):
    start = time.perf_counter()
    yield
    latencies[part].append(1e3 * (time.perf_counter() - start))


localiser, planner, controller = Localiser(), Planner(), Controller()
truth, odometry, log = START, Pose.identity(2), defaultdict(list)
for tick in range(TICKS):
    now, sightings = tick * DT, sense(truth)
    with timed("smoother"):
        estimate = localiser.update(odometry, sightings)
    if tick in (0, DOOR_CLOSES):
        grid = floor_plan(door_is_open=tick == 0)
        planner.set_map(grid)
    if tick % 5 == 0 and tick < TICKS - 3 * HORIZON:
        with timed("planner"):
            planner.update(now, estimate.t)
        for note in planner.plan.notes:
            print(f"at {now:.1f} s {note}")
    way = planner.at(now + DT * torch.arange(1, HORIZON + 1))[:, :2]
    with timed("controller"):
        command = controller.update(estimate, way)

    entry = {"truth": truth.t, "estimate": estimate.t, "command": command, "grid": grid}
    entry |= {"plan": planner.plan[planner.x], "ahead": controller.last[controller.x].t}
    for name, value in entry.items():
        log[name].append(value)
    before, truth = truth, drive(truth, command * (1 + 0.05 * torch.randn(2)))  # The wheels slip.
    slip = ODOMETRY_SIGMAS * torch.randn(3)
    odometry = (truth - before) + Pose(slip[2:], slip[:2])

path, estimates, commands = (torch.stack(log[name]) for name in ("truth", "estimate", "command"))
clearance = min(grid.distance(at) for grid, at in zip(log["grid"], path, strict=True)) - RADIUS
print(
    f"ended {(truth.t - GOAL).norm():.3f} m from the goal, with a least clearance of {clearance:.3f} m "
    f"and a worst error of {(estimates - path).norm(dim=1).max():.3f} m in its position"
)
print("top speed {:.3f} m/s, top turn {:.3f} rad/s".format(*commands.abs().amax(0)))
print(
    f"{'latency, ms':12}{'median':>8}{'95%':>8}{'worst':>8}{'first':>9} (the first call compiles)"
)
for part, (first, *later) in latencies.items():
    median, high, worst = torch.tensor(later).quantile(torch.tensor([0.5, 0.95, 1]))
    print(f"{part:12}{median:8.2f}{high:8.2f}{worst:8.2f}{first:9.0f}")

room, motors = pictures.panels(2)
room.figure.set_size_inches(10, 3.6)
walls = room.imshow(grid.values.T < 0, cmap="Greys", vmax=1.6, origin="lower", extent=(0, 8, 0, 5))
room.plot(*BEACONS.T, "^", color="tab:orange", label="beacons")
room.plot(*GOAL, "*", color="tab:green", markersize=12)
styles = {"plan": "tab:green", "truth": "0.3", "estimate": "tab:blue", "ahead": "tab:red"}
lines = {name: room.plot([], [], color=color, label=name)[0] for name, color in styles.items()}
body = room.add_patch(Circle(START.t, RADIUS, color="tab:blue", alpha=0.4))
room.legend(
    ncols=5, loc="upper center", bbox_to_anchor=(0.5, 1.13), fontsize="small", frameon=False
)
shares = commands / torch.tensor([TOP_SPEED, TOP_TURN])
motors.plot(DT * torch.arange(TICKS), shares, label=["speed", "turn"])
motors.hlines([-1, 1], 0, DT * TICKS, colors="0.4", linestyles="--")
motors.set(title="commands, as shares of their limits", xlabel="s")
motors.legend(loc="upper right", bbox_to_anchor=(1, 0.94))
cursor = motors.axvline(0, color="0.4")
room.figure.draw_without_rendering()
room.figure.set_layout_engine("none")


def draw(tick: int) -> None:
    walls.set_data(log["grid"][tick].values.T < 0)
    lines["truth"].set_data(*path[: tick + 1].T)
    lines["estimate"].set_data(*estimates[: tick + 1].T)
    for name in ("plan", "ahead"):
        lines[name].set_data(*log[name][tick][:, :2].T)
    body.set_center(path[tick])
    cursor.set_xdata([DT * tick])


frames = torch.linspace(0, TICKS - 1, arguments.size).long().tolist()
arguments.output.parent.mkdir(parents=True, exist_ok=True)
FuncAnimation(room.figure, draw, frames).save(arguments.output, PillowWriter(fps=10), dpi=80)
print(f"saved {arguments.output}")
