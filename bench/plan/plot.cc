#include "bench/plan/plot.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace forkd::bench::plan {
namespace {

constexpr double figure_width = 880, figure_height = 320;
constexpr double plot_left = 70, plot_right = figure_width - 30, plot_top = 12, plot_bottom = figure_height - 48;

// From 0 to 1.
double along(const Axis& axis, double value) {
  const double first = axis.ticks.front().value, last = axis.ticks.back().value;
  value = std::clamp(value, first, last);
  return axis.logarithmic ? std::log(value / first) / std::log(last / first) : (value - first) / (last - first);
}

double across(const Plot& plot, double x) {
  return std::lerp(plot_left, plot_right, along(plot.x, x));
}

double down(const Plot& plot, double y) {
  return std::lerp(plot_bottom, plot_top, along(plot.y, y));
}

Tick numbered_tick(double value) {
  return {value, fmt::format("{:.8g}", value)};
}

std::string draw_axes(const Plot& plot) {
  constexpr double gap = 8, text_height = 12;
  std::string svg;
  for (const Tick& tick : plot.x.ticks) {
    svg += fmt::format(
        R"(<path class="grid" d="M{0:.1f} {1}V{2}"/><text x="{0:.1f}" y="{3}" text-anchor="middle">{4}</text>)",
        across(plot, tick.value), plot_top, plot_bottom, plot_bottom + gap + text_height, escape_markup(tick.label));
  }
  for (const Tick& tick : plot.y.ticks) {
    svg += fmt::format(
        R"(<path class="grid" d="M{1} {0:.1f}H{2}"/><text x="{3}" y="{0:.1f}" dy="4" text-anchor="end">{4}</text>)",
        down(plot, tick.value), plot_left, plot_right, plot_left - gap, escape_markup(tick.label));
  }
  svg += fmt::format(R"(<text x="{}" y="{}" text-anchor="middle">{}</text>)", (plot_left + plot_right) / 2,
                     figure_height - gap, escape_markup(plot.x.title));
  svg += fmt::format(R"svg(<text transform="translate({} {}) rotate(-90)" text-anchor="middle">{}</text>)svg",
                     text_height + 2, (plot_top + plot_bottom) / 2, escape_markup(plot.y.title));
  return svg;
}

std::string draw_series(const Plot& plot, const Series& series) {
  std::string path, marks;
  for (const Point& point : series.points) {
    const double x = across(plot, point.x), y = down(plot, point.y);
    path += fmt::format("{:.1f},{:.1f} ", x, y);
    const std::string tip = fmt::format("<title>{}</title>", escape_markup(point.tip));
    if (series.mark == Mark::line_and_dots) {
      marks += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3.5">{}</circle>)", x, y, tip);
    } else if (series.mark == Mark::diamonds) {
      marks += fmt::format(R"(<path d="M{:.1f} {:.1f}m0 -7l7 7l-7 7l-7 -7z">{}</path>)", x, y, tip);
    }
  }
  if (series.mark != Mark::diamonds) {
    marks += fmt::format(R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="2"{}/>)", path, series.colour,
                         series.mark == Mark::dashes ? R"( stroke-dasharray="6 5")" : "");
  }
  return fmt::format(R"(<g fill="{}">{}</g>)", series.colour, marks);
}

std::string_view legend_symbol(Mark mark) {
  return mark == Mark::diamonds ? "&#9670;" : mark == Mark::dashes ? "- -" : mark == Mark::line ? "&#9473;" : "&#9679;";
}

}  // namespace

std::string escape_markup(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    const bool special = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    escaped += special ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return escaped;
}

Axis linear_axis(std::string title, double most) {
  constexpr double most_steps = 6;
  if (!(most > 0)) most = 1;
  const double decade = std::pow(10, std::floor(std::log10(most / most_steps)));
  double step = 0;
  for (const double factor : {1, 2, 5, 10}) {
    step = factor * decade;
    if (step * most_steps >= most) break;
  }
  Axis axis{std::move(title)};
  for (int index = 0; axis.ticks.empty() || axis.ticks.back().value < most; ++index) {
    axis.ticks.push_back(numbered_tick(index * step));
  }
  return axis;
}

Axis logarithmic_axis(std::string title, double least, double most) {
  Axis axis{.title = std::move(title), .logarithmic = true};
  for (int power = static_cast<int>(std::floor(std::log10(least)));
       axis.ticks.size() < 2 || axis.ticks.back().value < most; ++power) {
    axis.ticks.push_back(numbered_tick(std::pow(10, power)));
  }
  return axis;
}

std::string to_figure(const Plot& plot) {
  std::string legend, drawing = draw_axes(plot);
  for (const Series& series : plot.series) {
    if (series.points.empty()) continue;
    drawing += draw_series(plot, series);
    legend += fmt::format(R"(<span><b style="color:{}">{}</b> {}</span> )", series.colour, legend_symbol(series.mark),
                          escape_markup(series.name));
  }
  return fmt::format(R"(<figure><h2>{0}</h2><svg viewBox="0 0 {1} {2}" role="img" aria-label="{0}">{3}</svg>)"
                     "<figcaption>{4}</figcaption></figure>\n",
                     escape_markup(plot.title), figure_width, figure_height, drawing, legend);
}

}  // namespace forkd::bench::plan
