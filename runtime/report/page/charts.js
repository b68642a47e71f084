// Line charts, and the curves of training.

function shape(tag, attributes, ...children) {
  const node = document.createElementNS('http://www.w3.org/2000/svg', tag);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children.flat());
  return node;
}

// Maps the range of `values`, widened if it is a point, onto `from` to `to`.
function linearScale(values, from, to) {
  let low = smallest(values), high = largest(values);
  if (high - low <= 1e-9 * Math.abs(high))
    [low, high] = [low - (Math.abs(low) / 10 || 1), high + (Math.abs(high) / 10 || 1)];
  return {
    low,
    high,
    at: (value) => from + (value - low) / (high - low) * (to - from),
    valueAt: (position) => low + (position - from) / (to - from) * (high - low),
  };
}

function seriesShapes({points, colour, isDotted}, x, y, isStepped) {
  const pair = (point, key) => `${x.at(point.x).toFixed(1)},${y.at(point[key] ?? point.y).toFixed(1)}`;
  const line = points.map((point, i) => {
    return isStepped && i > 0 ? `${pair({x: point.x, y: points[i - 1].y}, 'y')} ${pair(point, 'y')}` :
                                pair(point, 'y');
  });
  const band =
      [...points.map((point) => pair(point, 'high')), ...points.map((point) => pair(point, 'low')).reverse()];
  const dots = points.length === 1 || (isDotted && points.length <= 50) ? points : [];
  return [
    shape('polygon', {points: band.join(' '), fill: colour, opacity: 0.2}),
    shape('polyline', {
      points: line.join(' '),
      fill: 'none',
      stroke: colour,
      'stroke-width': 1.5,
      'stroke-dasharray': isDotted ? '4 3' : 'none'
    }),
    ...dots.map((point) => shape('circle', {cx: x.at(point.x), cy: y.at(point.y), r: 3, fill: colour})),
  ];
}

// A series has a label, a colour and points. A point has x and y, and may stand for values from `low` to
// `high`.
function lineChart(
    title, allSeries, {formatX, isStepped = false, isWhole = false, fromZero = false, width = 610}) {
  const series = allSeries.filter(({points}) => points.length > 0),
        points = series.flatMap((one) => one.points);
  if (points.length === 0) return null;
  const left = 62, right = width - 30, bottom = 176;
  const x = linearScale(points.map((point) => point.x), left, right);
  const values = points.flatMap((point) => [point.low ?? point.y, point.high ?? point.y]);
  const y = linearScale(fromZero ? [0, ...values] : values, bottom, 8);
  const chart = shape(
      'svg', {class: 'chart', viewBox: `0 0 ${width} ${bottom + 22}`, role: 'img', 'aria-label': title},
      ticks(y.low, y.high, 5)
          .flatMap(
              (value) =>
                  [shape(
                       'line',
                       {x1: left, x2: right, y1: y.at(value), y2: y.at(value), stroke: kColours.idle}),
                   shape(
                       'text', {x: left - 6, y: y.at(value) + 4, 'text-anchor': 'end'}, formatNumber(value)),
  ]),
      ticks(x.low, x.high, width / 110)
          .filter((value) => !isWhole || Number.isInteger(value))
          .map((value) => {
            return shape('text', {x: x.at(value), y: bottom + 16, 'text-anchor': 'middle'}, formatX(value));
          }),
      series.flatMap((one) => seriesShapes(one, x, y, isStepped)));
  withTip(chart, (event) => {
    const box = chart.getBoundingClientRect(), at = x.valueAt((event.clientX - box.left) * width / box.width);
    const distance = (point) => isStepped && point.x > at ? Infinity : Math.abs(point.x - at);
    return [
      title, ...series.map((one) => {
        const point = one.points.reduce((best, next) => distance(next) < distance(best) ? next : best);
        const spread =
            point.low < point.high ? ` (${formatNumber(point.low)} to ${formatNumber(point.high)})` : '';
        return `${one.label}, ${point.name ?? formatX(point.x)}: ${formatNumber(point.y)}${spread}`;
      })
    ].join('\n');
  });
  return element('div', {}, element('h3', {}, title), chart, series.length > 1 && legend(series));
}

function curvesSection(runs) {
  const seriesOf = (key, isDotted = false) =>
      runs.map((run, index) => ({
                 label: isDotted ? `${run.name}, validation` : run.name,
                 isDotted,
                 colour: kSeriesColours[index % kSeriesColours.length],
                 points: run.curves.series[key].map(([first, last, y, low, high]) => {
                   return {
                     x: (first + last) / 2,
                     y,
                     low,
                     high,
                     name: first === last ? `step ${first}` : `steps ${first} to ${last}`
                   };
                 }),
               }));
  const chart = (title, series, fromZero) =>
      lineChart(title, series, {formatX: formatWhole, isWhole: true, fromZero});
  return runs.some((run) => run.curves.steps > 0) &&
      section(
             'curves', 'Training, by step',
             element(
                 'div', {className: 'two'},
                 chart('Loss', [...seriesOf('loss'), ...seriesOf('val_loss', true)], false),
                 chart('Tokens a second', seriesOf('tokens_per_s'), true),
                 chart('Gradient norm', seriesOf('grad_norm'), true),
                 chart('Learning rate', seriesOf('lr'), true),
                 chart('Auxiliary loss', seriesOf('aux_loss'), true),
                 chart(
                     'Busiest expert over the mean, in the worst layer', seriesOf('expert_imbalance'), true)),
             runs.some((run) => run.curves.steps > 1000) &&
                 note(
                     'A point is the mean of several steps, and the band runs from their lowest to their highest.'));
}
