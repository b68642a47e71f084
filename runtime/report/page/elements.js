// Formats, and the pieces that all sections are made of. Text only ever enters the page as text nodes.

const kColours = {
  forward: '#3b78c3',
  backward: '#7a5aa8',
  inputGrad: '#2a9d8f',
  weightGrad: '#c9822b',
  optimizer: '#566170',
  link: '#d6453d',
  gradientLink: '#9e2b25',
  tied: '#e8927c',
  tensorParallel: '#d9569e',
  dataParallel: '#8c564b',
  data: '#e3c01c',
  waiting: '#bcc4cf',
  idle: '#e4e8ed',
};
const kSeriesColours =
    ['#3b78c3', '#d6453d', '#2a9d8f', '#c9822b', '#7a5aa8', '#d9569e', '#566170', '#8c564b'];

const formatNumber = (value) => value.toLocaleString('en-US', {maximumSignificantDigits: 5});
const formatWhole = (value) => Math.round(value).toLocaleString('en-US');
const formatMs = (ms) => `${ms.toFixed(ms < 10 ? 2 : ms < 1000 ? 1 : 0)} ms`;
const formatShare = (share) => `${(100 * share).toFixed(share > 0 && share < 0.095 ? 1 : 0)}%`;

function formatBytes(bytes) {
  const mebibytes = bytes / 2 ** 20;
  if (mebibytes < 0.1) return `${(bytes / 1024).toFixed(0)} KiB`;
  return mebibytes < 102.4 ? `${mebibytes.toFixed(1)} MiB` : `${(mebibytes / 1024).toFixed(2)} GiB`;
}

const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const mean = (values) => values.reduce((a, b) => a + b, 0) / values.length;

// About `count` round numbers from `low` to `high`.
function ticks(low, high, count) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({length: Math.floor(high / step) - first + 1}, (_, i) => (first + i) * step + 0);
}

// Children may be text, nodes, lists of those, or false.
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat(2).filter((child) => child !== false && child != null));
  return node;
}

const section = (id, title, ...children) => element('section', {id}, element('h2', {}, title), children);
const note = (...children) => element('p', {className: 'note'}, children);

// Parts between backticks become code.
const prose = (text) => text.split('`').map((part, i) => i % 2 ? element('code', {}, part) : part);

// `options` are pairs of a value and its label.
function chooser(label, options, onChange) {
  const select = element(
      'select', {onchange: () => onChange(options[select.selectedIndex][0])},
      options.map(([, text]) => element('option', {}, text)));
  return element('label', {}, `${label} `, select);
}

// Its content is made when it is first opened.
function folded(title, makeContent) {
  const details = element('details', {}, element('summary', {}, title));
  details.addEventListener('toggle', () => details.append(makeContent()), {once: true});
  return details;
}

// Hides it if there is no text.
function showTip(event, text) {
  const tip = document.getElementById('tip');
  tip.hidden = !text;
  tip.textContent = text;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${Math.max(0, Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 8))}px`;
}

function withTip(node, textAt) {
  node.addEventListener('pointermove', (event) => showTip(event, textAt(event)));
  node.addEventListener('pointerleave', (event) => showTip(event, ''));
  return node;
}

function legend(entries) {
  return element('div', {className: 'legend'}, entries.map(({label, colour}) => {
    return element('span', {}, element('span', {className: 'swatch', style: `background:${colour}`}), label);
  }));
}

// `parts` have a label, a colour and a value. The bar fills its place at `full`.
function stackedBar(title, parts, full, format, side = 'width') {
  const shown = parts.filter((part) => part.value > 0);
  const total = shown.reduce((sum, part) => sum + part.value, 0);
  const bar =
      element('div', {className: 'bar', style: `${side}:${100 * total / full}%`}, shown.map((part) => {
        return element('div', {style: `flex:${1000 * part.value / total};background:${part.colour}`});
      }));
  const line = (part) => `${part.label}: ${format(part.value)} (${formatShare(part.value / total)})`;
  return withTip(bar, () => [title, ...shown.map(line)].join('\n'));
}

// A column is its title, what it shows of a row, and perhaps a class.
function table(columns, rows) {
  const cells = (tag, content) => element('tr', {}, columns.map((column) => {
    return element(tag, {className: column[2] ?? ''}, content(column));
  }));
  return element(
      'div', {className: 'scroll'},
      element(
          'table', {}, cells('th', (column) => column[0]),
          rows.map((row) => cells('td', (column) => column[1](row)))));
}
