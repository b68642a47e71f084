// Turns a step into lanes of bars, and draws them. A bar has a start, an end, a colour and a title; `top` and
// `height` are shares of its lane, and later bars cover earlier ones.

const kJobKinds = {
  F: {label: 'forward', colour: kColours.forward},
  B: {label: 'backward', colour: kColours.backward},
  I: {label: 'input gradient', colour: kColours.inputGrad},
  W: {label: 'weight gradient', colour: kColours.weightGrad},
};
const kExposedColour = '#f6c9c5';
const kLabelWidth = 70, kAxisHeight = 20;

// `times` are starts and ends in turn.
function jobBars(names, times, height) {
  const firstStage = smallest(names.map((job) => parseInt(job)));
  return names.map((job, i) => {
    const [, stage, kind, microBatch, slice] = job.match(/(\d+)(.)(\d+)\.?(\d*)/),
                                      {label, colour} = kJobKinds[kind];
    return {
      start: times[2 * i],
      end: times[2 * i + 1],
      top: 0,
      height,
      text: microBatch,
      colour: Number(stage) === firstStage ? colour : `${colour}b0`,
      title:
          `${job}: ${label} of ${slice && `slice ${slice} of `}micro-batch ${microBatch} on stage ${stage}`,
    };
  });
}

// `ranksPerStage` leads from the pipeline's ranks to the run's. Only tall lanes show hidden transfers.
function measuredLane(row, plan, ranksPerStage, isTall) {
  const height = isTall ? 0.74 : 1;
  const bar = (times, i, colour, title) =>
      ({start: times[i], end: times[i + 1], top: 0, height, colour, title});
  const rankAt = (pipelineRank) => row.rank + (pipelineRank - row.pipeline_rank) * ranksPerStage;
  const wires = plan.transfers.map(([name, from, to], i) => {
    const route =
        from === to ? 'in the data-parallel group' : `from rank ${rankAt(from)} to rank ${rankAt(to)}`;
    return bar(row.transfers, 2 * i, kExposedColour, `${name}, ${route}`);
  });
  const strips =
      !isTall ? [] : plan.transfers.map(([, from, to], i) => ({
                                          ...wires[i],
                                          top: from === row.pipeline_rank ? 0.89 : 0.78,
                                          height: 0.09,
                                          colour: from === to ? kColours.dataParallel : kColours.link,
                                        }));
  const isTensorParallel = row.collectives[0] < row.blocks[2 * plan.jobs.length];
  const collectives = [], norm = 2 * plan.jobs.length;
  for (let i = 0; i < row.collectives.length; i += 3) {
    const gathers = row.collectives[i] >= row.blocks[norm + 2],
          lowerPart = {top: 0.62 * height, height: 0.38 * height};
    const [colour, title] = gathers ? [kColours.dataParallel, 'all-gather of the new weights'] :
                                      [kColours.tensorParallel, 'tensor-parallel collective'];
    collectives.push(
        {
          ...bar(row.collectives, i, kColours.waiting, 'waiting for a collective\'s last member'),
          ...lowerPart
        },
        {...bar(row.collectives, i + 1, colour, title), ...lowerPart});
  }
  return {
    label: `rank ${row.rank}`,
    rank: row.rank,
    bars: [
      {...bar(row.whole, 0, '#f1f3f6', 'idle'), isBackground: true},
      bar(row.data, 0, kColours.data, 'reading the batch'),
      ...wires,
      ...jobBars(plan.jobs, row.blocks, height)
          .map((job) => ({...job, textAt: isTensorParallel ? 0.32 : 0.5})),
      bar(row.blocks, norm, kColours.optimizer, 'norm of the gradients'),
      bar(row.blocks, norm + 2, kColours.optimizer, 'update'),
      ...collectives,
      ...strips,
    ].filter(({start, end}) => end > start),
  };
}

// Lanes on a canvas, from `view.start` to `view.end`.
class LaneCanvas {
  constructor(view, label) {
    this.view = view;
    this.canvas =
        withTip(element('canvas', {role: 'img', ariaLabel: label}), (event) => this.describe(event));
    this.lanes = [];
    this.path = [];  // ranks, starts and ends in turn
    this.pitch = 1;
    this.isBare = false;  // without labels or an axis
  }

  get left() { return this.isBare ? 0 : kLabelWidth; }
  get scale() { return (this.canvas.clientWidth - this.left) / (this.view.end - this.view.start); }
  get laneHeight() { return this.pitch - (this.pitch > 14 ? 4 : this.pitch > 3 ? 1 : 0); }
  xOf(time) { return this.left + (time - this.view.start) * this.scale; }
  timeAt(event) { return this.view.start + (event.offsetX - this.left) / this.scale; }

  describe(event) {
    const lane = this.lanes[Math.floor(event.offsetY / this.pitch)], time = this.timeAt(event);
    const depth = event.offsetY % this.pitch / this.laneHeight, slack = 0.5 / this.scale;
    const bar = event.offsetX >= this.left &&
        lane?.bars
            .filter((candidate) => {
              return candidate.start - slack <= time && time <= candidate.end + slack &&
                  candidate.top <= depth && depth <= candidate.top + candidate.height + 0.03;
            })
            .pop();
    if (!bar) return '';
    if (bar.isBackground) return `${bar.title}\n${lane.label}, at ${formatMs(time)}`;
    return `${bar.title}\n${lane.label}: ${formatNumber(bar.end - bar.start)} ms, from ${
        formatMs(bar.start)}`;
  }

  draw() {
    const width = this.canvas.clientWidth, bottom = this.lanes.length * this.pitch;
    const height = bottom + (this.isBare ? 0 : kAxisHeight);
    Object.assign(this.canvas, {width: width * devicePixelRatio, height: height * devicePixelRatio});
    this.canvas.style.height = `${height}px`;
    const pen = this.canvas.getContext('2d');
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, {font: '11px system-ui, sans-serif', textBaseline: 'middle', textAlign: 'center'});
    this.lanes.forEach((lane, index) => this.drawBars(pen, lane.bars, index * this.pitch, width));
    this.drawPath(pen);
    if (!this.isBare) this.drawLabels(pen, bottom, width);
  }

  drawBars(pen, bars, top, width) {
    const {scale, left: edge, laneHeight} = this, origin = edge - this.view.start * scale;
    for (const bar of bars) {
      const left = Math.max(edge, origin + bar.start * scale),
            right = Math.min(width, origin + bar.end * scale);
      if (right <= left) continue;
      const gap = bar.text && right - left > 4 ? 1 : 0, height = bar.height * laneHeight;
      pen.fillStyle = bar.colour;
      pen.fillRect(left, top + bar.top * laneHeight, Math.max(right - left - gap, 0.4), height);
      if (!bar.text || height < 12 || right - left < 7 * bar.text.length + 3) continue;
      pen.fillStyle = '#fff';
      pen.fillText(bar.text, (left + right - gap) / 2, top + (bar.textAt ?? 0.5) * height + 1);
    }
  }

  drawPath(pen) {
    const tops = new Map(this.lanes.map((lane, index) => [lane.rank, index * this.pitch + 1]));
    pen.beginPath();
    for (let i = 0; i < this.path.length; i += 3) {
      const top = tops.get(this.path[i]);
      if (top === undefined) continue;
      const continues = i > 0 && tops.has(this.path[i - 3]);
      pen[continues ? 'lineTo' : 'moveTo'](this.xOf(this.path[i + 1]), top);
      pen.lineTo(this.xOf(this.path[i + 2]), top);
    }
    Object.assign(pen, {strokeStyle: '#111', lineWidth: this.pitch > 14 ? 2 : 1.2}).stroke();
  }

  drawLabels(pen, bottom, width) {
    pen.clearRect(0, 0, this.left, bottom);
    pen.fillStyle = '#5d6877';
    for (const time of ticks(this.view.start, this.view.end, width / 130)) {
      pen.fillRect(this.xOf(time), bottom, 1, 4);
      if (this.xOf(time) < width - 30)
        pen.fillText(`${+ time.toPrecision(9)} ms`, this.xOf(time), bottom + 12);
    }
    pen.textAlign = 'left';
    const stride = 2 ** Math.max(0, Math.ceil(Math.log2(14 / this.pitch)));
    for (let index = 0; index < this.lanes.length; index += stride)
      pen.fillText(this.lanes[index].label, 0, index * this.pitch + Math.max(6, 0.4 * this.laneHeight));
  }
}
