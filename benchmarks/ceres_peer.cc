// Ceres' side of beside_ceres.py. Usage: ceres_peer BAL_FILE THREADS COST [LINEAR_SOLVER]
// It stops once it is at or below COST, and prints its seconds, steps and cost.
#include <ceres/ceres.h>
#include <ceres/rotation.h>

#include <array>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

// A BAL camera is a rotation vector, a translation, a focal length and two radial terms.
struct Reprojection {
  std::array<double, 2> pixel;

  template <typename T>
  bool operator()(const T* camera, const T* point, T* residual) const {
    T turned[3];
    ceres::AngleAxisRotatePoint(camera, point, turned);
    T ray[2];
    for (int k = 0; k < 2; ++k) ray[k] = -(turned[k] + camera[3 + k]) / (turned[2] + camera[5]);
    const T r2 = ray[0] * ray[0] + ray[1] * ray[1];
    const T scale = camera[6] * (1.0 + camera[7] * r2 + camera[8] * r2 * r2);
    for (int k = 0; k < 2; ++k) residual[k] = scale * ray[k] - pixel[k];
    return true;
  }
};

struct StopAt : ceres::IterationCallback {
  double cost;
  ceres::CallbackReturnType operator()(const ceres::IterationSummary& step) override {
    const bool reached = step.step_is_successful && step.cost <= cost;
    return reached ? ceres::SOLVER_TERMINATE_SUCCESSFULLY : ceres::SOLVER_CONTINUE;
  }
};

int main(int argc, char** argv) {
  if (argc != 4 && argc != 5) return 2;
  std::ifstream in(argv[1]);
  std::size_t camera_count, point_count, count;
  if (!(in >> camera_count >> point_count >> count)) return 1;
  std::vector<std::array<double, 9>> cameras(camera_count);
  std::vector<std::array<double, 3>> points(point_count);
  ceres::Problem problem;
  for (std::size_t k = 0, camera, point; k < count; ++k) {
    auto* observation = new Reprojection;
    in >> camera >> point >> observation->pixel[0] >> observation->pixel[1];
    problem.AddResidualBlock(new ceres::AutoDiffCostFunction<Reprojection, 2, 9, 3>(observation),
                             nullptr, cameras.at(camera).data(), points.at(point).data());
  }
  for (auto& camera : cameras)
    for (double& number : camera) in >> number;
  for (auto& point : points)
    for (double& number : point) in >> number;

  StopAt stop;
  stop.cost = std::stod(argv[3]);
  ceres::Solver::Options options;
  options.callbacks = {&stop};
  options.num_threads = std::stoi(argv[2]);
  options.linear_solver_type = camera_count > 100 ? ceres::SPARSE_SCHUR : ceres::DENSE_SCHUR;
  if (argc == 5 && !ceres::StringToLinearSolverType(argv[4], &options.linear_solver_type)) return 2;
  options.preconditioner_type = ceres::SCHUR_JACOBI;
  options.function_tolerance = 1e-9;
  options.max_num_iterations = 200;
  ceres::Solver::Summary summary;
  ceres::Solve(options, &problem, &summary);
  std::cout.precision(12);
  std::cout << summary.total_time_in_seconds << ' ' << summary.iterations.size() - 1 << ' '
            << summary.final_cost << '\n';
}
