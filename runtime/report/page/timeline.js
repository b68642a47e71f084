// The measured step above the planned one, on one axis that zooms.

const ranksPerStage = (measured) => measured.ranks.filter((rank) => rank.pipeline_rank === 0).length;
const endOfStep = (timeline) => largest(timeline.rows.map((row) => row.whole[1]));
const pitchFor = (lanes, space) => Math.max(1, Math.min(34, Math.floor(space / lanes)));

function showMeasured(drawing, measured, rows, space) {
  const width = ranksPerStage(measured);
  drawing.pitch = pitchFor(rows.length, space);
  drawing.lanes = rows.map((row) => {
    return measuredLane(row, measured.timeline.plans[row.pipeline_rank], width, drawing.pitch > 14);
  });
}

// Draws once it has a width, and whenever that changes.
function drawWhenSized(drawing) {
  let width = 0;
  new ResizeObserver(() => {
    if (width === drawing.canvas.clientWidth) return;
    width = drawing.canvas.clientWidth;
    requestAnimationFrame(() => drawing.draw());
  }).observe(drawing.canvas);
  return drawing.canvas;
}

class Timeline {
  constructor(measured) {
    this.measured = measured;
    this.view = {start: 0, end: 1};
    this.end = 1;
    this.actual = new LaneCanvas(this.view, 'The measured step, by rank');
    this.planned = new LaneCanvas(this.view, 'The planned step, by rank of the pipeline');
    this.range = element('span', {id: 'range', className: 'note'});
    this.plannedTitle = element('h3');
    this.actual.path = measured.timeline.path;
    this.showRows(measured.timeline.rows);
    this.showPlan('simulated');
    for (const drawing of [this.actual, this.planned]) this.listen(drawing);
  }

  showRows(rows) { showMeasured(this.actual, this.measured, rows, 580); }

  showPlan(costs) {
    const {timeline} = this.measured, plans = Object.entries(timeline.plans);
    const prefix = ranksPerStage(this.measured) > 1 ? 'pipeline' : 'rank';
    this.planned.pitch = Math.min(26, pitchFor(plans.length, 390));
    this.planned.lanes =
        plans.map(([rank, plan]) => ({label: `${prefix} ${rank}`, bars: jobBars(plan.jobs, plan[costs], 1)}));
    this.plannedTitle.textContent = `Planned: ${formatMs(timeline[`${costs}_ms`])}`;
    this.end = Math.max(endOfStep(timeline), largest(plans.map(([, plan]) => plan[costs].at(-1))));
    this.show(0, this.end);
  }

  show(start, length) {
    const shown = Math.min(this.end, Math.max(length, 0.005));
    this.view.start = Math.max(0, Math.min(start, this.end - shown));
    this.view.end = this.view.start + shown;
    this.range.textContent = `${formatMs(this.view.start)} to ${formatMs(this.view.end)}`;
    cancelAnimationFrame(this.frame);
    this.frame =
        requestAnimationFrame(() => [this.actual, this.planned].forEach((drawing) => drawing.draw()));
  }

  get length() { return this.view.end - this.view.start; }

  zoom(factor, about = (this.view.start + this.view.end) / 2) {
    this.show(about - (about - this.view.start) * factor, this.length * factor);
  }

  listen(drawing) {
    drawing.canvas.addEventListener('wheel', (event) => {
      if (event.deltaY >= 0 && this.length >= this.end) return;  // the page scrolls
      event.preventDefault();
      this.zoom(Math.exp(Math.max(-0.5, Math.min(0.5, event.deltaY / 300))), drawing.timeAt(event));
    });
    drawing.canvas.addEventListener('pointermove', (event) => {
      if (event.buttons === 1) this.show(this.view.start - event.movementX / drawing.scale, this.length);
    });
    drawing.canvas.addEventListener('dblclick', () => this.show(0, this.end));
  }

  // All ranks, or those of one pipeline.
  rowChoices() {
    const {rows} = this.measured.timeline, width = ranksPerStage(this.measured);
    const pipelines = [...new Set(rows.map((row) => row.rank % width))].map((first) => {
      const {data_rank: data, tensor_rank: tensor} = this.measured.ranks[first];
      return [rows.filter((row) => row.rank % width === first), `data ${data}, tensor ${tensor}`];
    });
    return [[rows, 'all'], ...pipelines];
  }

  controls() {
    const redraw = () => this.zoom(1);
    const button = (text, onclick) => element('button', {onclick}, text);
    const pathBox = element('input', {
      type: 'checkbox',
      checked: true,
      onchange: () => {
        this.actual.path = pathBox.checked ? this.measured.timeline.path : [];
        redraw();
      }
    });
    return element(
        'div', {className: 'controls'},
        element(
            'span', {}, button('Zoom in', () => this.zoom(0.5)), ' ', button('Zoom out', () => this.zoom(2)),
            ' ', button('Whole step', () => this.show(0, this.end))),
        ranksPerStage(this.measured) > 1 &&
            chooser(
                'Ranks', this.rowChoices(),
                (rows) => {
                  this.showRows(rows);
                  redraw();
                }),
        chooser(
            'Plan at', [['simulated', 'the measured costs'], ['start_up', 'the costs expected at start-up']],
            (costs) => this.showPlan(costs)),
        element('label', {}, pathBox, ' Critical path'), this.range);
  }

  legend() {
    const used = new Set(this.actual.lanes.flatMap((lane) => lane.bars.map((bar) => bar.colour)));
    return legend([
      ...Object.values(kJobKinds),
      {label: 'optimizer', colour: kColours.optimizer},
      {label: 'exposed transfer', colour: kExposedColour},
      {label: 'on the wire: received above sent', colour: kColours.link},
      {label: 'tensor-parallel', colour: kColours.tensorParallel},
      {label: 'data-parallel', colour: kColours.dataParallel},
      {label: 'waiting for a member', colour: kColours.waiting},
      {label: 'reading data', colour: kColours.data},
    ].filter(({colour}) => used.has(colour)));
  }
}

function timelineSection(measured) {
  const timeline = new Timeline(measured),
        {rows, step, with_collectives: withCollectives} = measured.timeline;
  return section(
      'timeline', 'Timeline', timeline.controls(),
      element('h3', {}, `Measured, step ${step}: ${formatMs(measured.diagnosis.step_ms)}`),
      drawWhenSized(timeline.actual), timeline.plannedTitle, drawWhenSized(timeline.planned),
      timeline.legend(),
      note(
          'Scroll to zoom, drag to move, and point at a bar. Numbers are micro-batches.',
          rows.length < measured.ranks.length &&
              ` The step is large, so ${rows.length} of its ${
                  measured.ranks.length} ranks are drawn; the trace has all.`,
          !withCollectives && ' Jobs are drawn without their collectives.'));
}
