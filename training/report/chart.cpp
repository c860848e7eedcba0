#include "training/report/chart.h"

#include <algorithm>
#include <cmath>

#include "runtime/error.h"
#include "training/report/html.h"

namespace ortrain {
namespace {

constexpr size_t kMostPoints = 400;
constexpr size_t kMostMarkers = 40;
constexpr double kWidth = 360;
constexpr double kHeight = 190;
constexpr double kLeft = 58;
constexpr double kRight = kWidth - 14;
constexpr double kTop = 8;
constexpr double kBottom = kHeight - 34;

std::vector<Point> thinned(std::vector<Point> points) {
  std::erase_if(points, [](Point point) { return !std::isfinite(point.y); });
  const size_t group = (points.size() + kMostPoints - 1) / kMostPoints;
  std::vector<Point> means;
  for (size_t first = 0; first < points.size(); first += group) {
    const size_t count = std::min(group, points.size() - first);
    Point& mean = means.emplace_back();
    for (size_t i = first; i < first + count; ++i) mean = {mean.x + points[i].x / count, mean.y + points[i].y / count};
  }
  return means;
}

// A range that begins and ends on round numbers, and where it lies in the picture.
class Axis {
 public:
  Axis(const std::vector<Curve>& curves, double Point::* coordinate, double least_step, double from, double to)
      : from_(from), to_(to) {
    for (const Curve& curve : curves) {
      for (const Point& point : curve.points) {
        low_ = std::min(low_, point.*coordinate);
        high_ = std::max(high_, point.*coordinate);
      }
    }
    // A constant gets coarse ticks, whose labels are short.
    const double rough = std::max({(high_ - low_) / 5, std::abs(high_) / (high_ > low_ ? 500 : 4), least_step});
    const double power = std::pow(10, std::floor(std::log10(rough)));
    step_ = power * (rough <= power ? 1 : rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
    const double spare = high_ - low_ < step_ ? step_ / 2 : 0;
    low_ = std::floor((low_ - spare) / step_) * step_;
    high_ = std::ceil((high_ + spare) / step_) * step_;
  }

  double place(double value) const { return from_ + (value - low_) / (high_ - low_) * (to_ - from_); }

  std::vector<double> ticks() const {
    std::vector<double> values;
    for (long index = std::lround(low_ / step_); index <= std::lround(high_ / step_); ++index)
      values.push_back(index * step_);
    return values;
  }

 private:
  double low_ = HUGE_VAL;
  double high_ = -HUGE_VAL;
  double step_ = 1;
  double from_;
  double to_;
};

std::string draw_grid(const Axis& x, const Axis& y, const std::string& x_name) {
  std::string svg;
  for (const double tick : y.ticks()) {
    svg += text(R"(<path class="rule" d="M{} {:.1f}H{}"/><text x="{}" y="{:.1f}" text-anchor="end">{:g}</text>)", kLeft,
                y.place(tick), kRight, kLeft - 6, y.place(tick) + 4, tick);
  }
  for (const double tick : x.ticks())
    svg += text(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:g}</text>)", x.place(tick), kBottom + 16, tick);
  return svg + text(R"(<text x="{}" y="{}" text-anchor="middle">{}</text>)", (kLeft + kRight) / 2, kHeight - 3, x_name);
}

std::string draw_curve(const Curve& curve, const Axis& x, const Axis& y, const std::string& x_name) {
  std::string line;
  std::string markers;
  for (const Point& point : curve.points) {
    line += text("{:.1f},{:.1f} ", x.place(point.x), y.place(point.y));
    if (curve.points.size() > kMostMarkers) continue;
    markers += text(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.2"><title>{} {:g}: {:.5g}</title></circle>)",
                    x.place(point.x), y.place(point.y), x_name, point.x, point.y);
  }
  return text(R"(<polyline points="{}"/>{})", line, markers);
}

}  // namespace

std::string line_chart(const std::string& title, const std::string& x_name, std::vector<Curve> curves) {
  for (size_t index = 0; index < curves.size(); ++index) {
    Curve& curve = curves[index];
    curve.points = thinned(std::move(curve.points));
    if (curve.colour.empty()) curve.colour = text("hsl({} 70% 48%)", (210 + 177 * index + 41 * (index / 2)) % 360);
  }
  std::erase_if(curves, [](const Curve& curve) { return curve.points.empty(); });
  if (curves.empty()) return "";
  const Axis x(curves, &Point::x, 1, kLeft, kRight);
  const Axis y(curves, &Point::y, 1e-12, kBottom, kTop);
  std::string legend;
  std::string drawing = draw_grid(x, y, escape_html(x_name));
  for (size_t index = 0; index < curves.size(); ++index) {
    const Curve& curve = curves[index];
    const std::string colour = text(R"(style="color:{}")", curve.colour);
    if (!curve.name.empty()) legend += text(" <span><i {}></i>{}</span>", colour, escape_html(curve.name));
    drawing += text("<g {}>{}</g>", colour, draw_curve(curve, x, y, escape_html(x_name)));
  }
  return text(
      R"(<figure><figcaption><b>{0}</b>{1}</figcaption><svg viewBox="0 0 {2} {3}" role="img" aria-label="{0}">{4}</svg></figure>)",
      escape_html(title), legend, kWidth, kHeight, drawing);
}

}  // namespace ortrain
