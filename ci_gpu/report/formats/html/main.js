// Starts the page, and manages its theme. The theme follows the system setting until the button is used.

// Sets the theme. The theme attribute also reveals the parts of the page that need scripts.
function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  byId("theme").textContent = isDark ? "Light" : "Dark";
}

// Sets the theme, and draws the charts again in its colours.
function changeTheme(isDark) {
  setTheme(isDark);
  scene.palette = readPalette();
  timelines?.update();
}

// Shows the address's selection in the table and on the charts, and scrolls to `place`: "chart", "tests" or null.
function showChoice(place) {
  table?.update();
  timelines?.showChoice(place === "chart");
  if (place === "tests") byId("tests")?.scrollIntoView();
}

const scene = await readScene();
// The controls appear only now, so that none is used before it listens.
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
setTheme(systemIsDark.matches);

scene.view = new View(scene.duration);
scene.palette = readPalette();
const address = new Address(scene, showChoice);
// A report without tests has no table, and a report without devices has no charts.
const table = byId("tests") ? new TestTable(scene, address) : null;
const timelines = byId("timelines") ? new Timelines(scene, address, () => table?.update()) : null;

systemIsDark.onchange = () => changeTheme(systemIsDark.matches);
byId("theme").onclick = () => changeTheme(document.documentElement.dataset.theme !== "dark");
address.follow();
