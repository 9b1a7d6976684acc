// Starts the page, and keeps its theme. That follows the system's until the button is used.

// Sets the theme. Having one is also what reveals the parts of the page that need scripts.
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

// Shows what the address has chosen, in the table and on the charts.
function showChoice(scrollsThere) {
  table?.update();
  timelines?.showChoice(scrollsThere);
}

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
setTheme(systemIsDark.matches);

const scene = await readScene();
scene.view = new View(scene.duration);
scene.palette = readPalette();
const address = new Address(scene, showChoice);
// A report without tests has no table, and one without devices has no charts.
const table = byId("tests") ? new TestTable(scene, address) : null;
const timelines = byId("timelines") ? new Timelines(scene, address, () => table?.update()) : null;

systemIsDark.onchange = () => changeTheme(systemIsDark.matches);
byId("theme").onclick = () => changeTheme(document.documentElement.dataset.theme !== "dark");
showChoice(address.read());
if (address.isAboutTable) byId("tests")?.scrollIntoView();
