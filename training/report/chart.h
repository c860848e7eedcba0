// Line charts as inline SVG.
#pragma once

#include <string>
#include <vector>

namespace ortrain {

struct Point {
  double x = 0;
  double y = 0;
};

struct Curve {
  std::string name;
  std::vector<Point> points;
  std::string colour;  // In CSS. By default it follows from the curve's place.
};

// A <figure>, or nothing if no curve has a finite point. Long curves are averaged down to a few hundred points.
std::string line_chart(const std::string& title, const std::string& x_name, std::vector<Curve> curves);

}  // namespace ortrain
